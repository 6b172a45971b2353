"""The embedder weights that a gallery is bound to. Embeddings from different weights are not comparable."""

import os
from pathlib import Path

from mslg.errors import MslgError
from mslg.runtime.gallery.database import Database


def require_weights(database: Database, weights_hash: str) -> None:
    """Raise `MslgError` unless the gallery's weights have the hash `weights_hash`.

    Every write of embeddings calls this inside its transaction, since another process may have re-embedded the gallery.
    """
    if database.fetch_value("SELECT weights_hash FROM model") != weights_hash:
        raise MslgError(
            f"{database.name} was indexed with other weights. Pass the --model that indexed it, or re-embed it "
            f"with `mslg gallery reembed --gallery {database.name}` (and the same --model as now)."
        )


def register_weights(database: Database, weights_hash: str, location: Path | None) -> None:
    """Record the weights if the gallery has none, or else require a match. `location` is None for the bundled model."""
    if get_weights_hash(database) is None:
        stored_location = location and os.fsencode(location)
        database.execute(
            "INSERT INTO model SELECT ?, ? WHERE NOT EXISTS (SELECT * FROM model)", weights_hash, stored_location
        )
    require_weights(database, weights_hash)


def replace_weights(database: Database, weights_hash: str, location: Path | None) -> None:
    database.execute("DELETE FROM model")
    register_weights(database, weights_hash, location)


def get_weights_hash(database: Database) -> str | None:
    return database.fetch_value("SELECT weights_hash FROM model")


def get_model_location(database: Database) -> Path | None:
    """Return the path of the gallery's bundle or checkpoint, or None if it uses the bundled model or has no weights."""
    location = database.fetch_value("SELECT location FROM model")
    return Path(os.fsdecode(location)) if location else None
