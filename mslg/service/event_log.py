"""Reading the event log as the service's consumers get it."""

from mslg.runtime.gallery import events
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.events import EventMessage
from mslg.runtime.pipeline.events.messages import build_message

_BATCH_SIZE = 200


def get_thumbnail_path(sighting: int) -> str:
    return f"/api/sightings/{sighting}/thumbnail.jpg"


def read_next_events(database: Database, sequence: int) -> list[EventMessage]:
    """Return up to `_BATCH_SIZE` events after `sequence`, with each sighting's current name and thumbnail path."""
    batch = []
    with database.transaction(write=False):
        for event in events.read_events_after(database, sequence, _BATCH_SIZE):
            message, tracklet_id = build_message(database, event), event.location.tracklet
            if message.get("identity"):
                message["thumbnail"] = get_thumbnail_path(tracklet_id) if tracklet_id else None
            batch.append(message)
    return batch
