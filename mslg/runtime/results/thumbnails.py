"""Writing the thumbnails of a search."""

from collections.abc import Iterable
from pathlib import Path

from mslg.filesystem import write_atomically
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.people import Match
from mslg.runtime.results.provenance import get_thumbnail_name
from mslg.runtime.results.purging import purge_thumbnails


def write_thumbnails(directory: Path, database: Database, matches: Iterable[Match]) -> dict[int, str]:
    """Write each sighting's thumbnail, delete those of erased people, and return the new paths by sighting id."""
    purge_thumbnails(directory, database)
    paths: dict[int, str] = {}
    for match in matches:
        for sighting in match.sightings:
            if sighting.thumbnail:
                file = directory / get_thumbnail_name(match.identity, sighting.thumbnail)
                write_atomically(file, sighting.thumbnail, remove_stale=not paths, private=True)
                paths[sighting.id] = str(file)
    return paths
