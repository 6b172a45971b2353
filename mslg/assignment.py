"""The linear assignment problem."""

import lap  # importing SciPy's solver would add 0.25 s to startup
import numpy as np


def solve_assignment(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of the matching that maximises the sum of `gains` (rows, columns).

    Pairs with a gain of 0 or less are omitted.
    """
    if not gains.size:
        return np.empty(0, int), np.empty(0, int)
    columns = lap.lapjv(-gains.astype(np.float64), extend_cost=True, return_cost=False)[0]
    rows = np.flatnonzero((columns >= 0) & (gains[np.arange(len(gains)), columns] > 0))
    return rows, columns[rows]
