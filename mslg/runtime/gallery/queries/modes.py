"""How much of a person's stored footage is in colour, and how much is monochrome."""

from mslg.runtime.gallery.database import Database


def load_mode_weights(database: Database, person: int, max_count: int) -> tuple[float, float]:
    """Return the total weights of the colour and of the monochrome ones among the last `max_count` tracklets."""
    [(colour_weight, monochrome_weight)] = database.execute(
        "SELECT total(weight * (1 - monochrome)), total(weight * monochrome) "
        "FROM (SELECT weight, monochrome FROM tracklets WHERE person = ? ORDER BY id DESC LIMIT ?)",
        person,
        max_count,
    )
    return colour_weight, monochrome_weight
