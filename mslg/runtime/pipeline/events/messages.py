"""Event messages, as consumers get them. docs/serving.md documents the keys."""

from datetime import UTC, datetime, timedelta

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.events import EventMessage, LoggedEvent
from mslg.runtime.gallery.queries.people import get_name

REVISION_KINDS = ("revised", "withdrawn")


def make_message(
    event: str, camera: str, event_time: datetime | None, time_s: float, **details: object
) -> EventMessage:
    """Build a message. Its `time` is `event_time` in UTC, rounded to milliseconds, or None for an undated recording."""
    rounded_time = event_time and event_time.astimezone(UTC) + timedelta(microseconds=500)
    timestamp = rounded_time and rounded_time.isoformat(timespec="milliseconds")
    return {"event": event, "camera": camera, "time": timestamp, "time_s": round(time_s, 3)} | details


def get_kind(body: EventMessage) -> str:
    """Return what happened, such as "crossed", for an event or a revision of one."""
    return str(body.get("kind", body["event"]))


def build_message(database: Database, event: LoggedEvent) -> EventMessage:
    """Return a logged event with its sequence numbers and its person's present name, which the log does not store."""
    message = {"sequence": event.sequence, **event.body}
    if message["event"] in REVISION_KINDS:
        message["original"] = event.original
    if message.get("identity"):
        message["name"] = get_name(database, event.location.person or 0) or ""
    return message
