"""Unique result file names for the recordings of a run."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from mslg.directories import make_printable
from mslg.filesystem import make_absolute
from mslg.runtime.video.discovery import VIDEO_SUFFIXES

# ruff: noqa: PTH112, PTH122
# An archive has tens of thousands of files, and os.path on strings is several times faster than pathlib.


def make_result_names(paths: Sequence[Path]) -> list[str]:
    """Return a unique name for each of `paths`, ignoring case.

    The name is the file's stem. Collisions are resolved with the suffix, then the parent directories, then the index.
    """
    get_parent_parts = cache(lambda directory: make_absolute(Path(directory)).parts[1:])
    split_paths = []
    for path in paths:
        directory, name = os.path.split(path)
        if name.endswith(VIDEO_SUFFIXES) or not os.path.isdir(path):
            split_paths.append((get_parent_parts(directory), *os.path.splitext(name)))
        else:
            absolute_path = make_absolute(path)
            absolute_path = absolute_path.parent if absolute_path.name == "img1" else absolute_path
            split_paths.append((absolute_path.parts[1:-1], absolute_path.name, ""))
    stem_counts = Counter((parents, stem) for parents, stem, _ in split_paths)
    base_names = [
        stem + suffix.replace(".", "_") * (stem_counts[parents, stem] > 1) for parents, stem, suffix in split_paths
    ]
    names = list(base_names)
    colliding_indices = list(range(len(names)))
    depth = 0
    while colliding_indices:
        depth += 1
        name_counts = Counter(name.casefold() for name in names)
        colliding_indices = [index for index, name in enumerate(names) if name_counts[name.casefold()] > 1]
        for index in colliding_indices:
            parents = split_paths[index][0]
            prefixed = "_".join([*parents[-depth:], base_names[index]])
            names[index] = (
                prefixed if depth <= len(parents) else f"{base_names[index]}{f'_{index + 1}' * (depth - len(parents))}"
            )
    return [make_printable(name) for name in names]
