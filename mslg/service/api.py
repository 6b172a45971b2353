"""The JSON API: people, sightings, search and events."""

from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Header, HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.enrolled_photos import list_photo_ids
from mslg.runtime.gallery.person_versions import compute_version
from mslg.runtime.gallery.queries.ignored import get_first_tracklet_id
from mslg.runtime.gallery.queries.people import Person, Sighting
from mslg.runtime.gallery.tracklets import get_person_id, load_crop
from mslg.service.delivery import stream_events
from mslg.service.event_log import get_thumbnail_path
from mslg.service.requests import (
    ID_LIMIT,
    PHOTO_BODY,
    BrowserDependency,
    Cursor,
    ExistingIdentity,
    GalleryDependency,
    Id,
    SearchDependency,
    ServiceDependency,
)
from mslg.times import format_iso

router = APIRouter(prefix="/api")
Json = dict[str, Any]
Limit = Annotated[int, Query(ge=1, le=1000)]


def serialise_sighting(sighting: Sighting) -> Json:
    path = get_thumbnail_path(sighting.id)
    if sighting.visible_parts != sighting.parts:
        path += "?" + urlencode({"since": format_iso(sighting.start), "until": format_iso(sighting.end)})
    return sighting.as_dict() | {"thumbnail": path}


def serialise_person(database: Database, person: Person) -> Json:
    """Return a person's JSON. Call this in the transaction that loaded them, so that `version` describes it."""
    return person.as_dict() | {
        "sightings": [serialise_sighting(sighting) for sighting in person.sightings],
        "photos": [f"/api/photos/{id}.jpg" for id in list_photo_ids(database, person.identity)],
        "version": compute_version(database, person.identity),
    }


@router.get("/people", tags=["people"])
def people(gallery: GalleryDependency, browser: BrowserDependency, before: Cursor = None, limit: Limit = 100) -> Json:
    """Return `people` in descending id order, each with the sightings that match the filter.

    To get the next page, pass the returned `next` as `before`.
    """
    remaining_people = browser.iterate_people(before)
    page: list[Json] = []
    while len(page) <= limit:
        with gallery.database.transaction(write=False):  # one for each person, since a long one would block writers
            if not (person := next(remaining_people, None)):
                break
            page.append(serialise_person(gallery.database, person))
    return {"people": page[:limit], "next": page[-2]["identity"] if page[limit:] else None}


@router.get("/people/{identity}", tags=["people"])
def person(identity: ExistingIdentity, gallery: GalleryDependency, browser: BrowserDependency) -> Json:
    """Return one person's `identity`, `name`, `tags`, `sightings`, enrolled `photos` and `version`."""
    with gallery.database.transaction(write=False):
        return serialise_person(gallery.database, browser.load_person(identity))


@router.get("/sightings", tags=["people"])
def sightings(
    gallery: GalleryDependency, browser: BrowserDependency, before: Cursor = None, limit: Limit = 100
) -> Json:
    """Return the same page as /api/people, as a flat list of `sightings`, each with its `identity` and `name`."""
    page = people(gallery, browser, before, limit)
    rows = [
        {"identity": person["identity"], "name": person["name"], **sighting}
        for person in page["people"]
        for sighting in person["sightings"]
    ]
    return {"sightings": rows, "next": page["next"]}


@router.get("/sightings/{sighting}/thumbnail.jpg", tags=["people"], response_class=Response)
def thumbnail(sighting: Id, gallery: GalleryDependency, browser: BrowserDependency) -> Response:
    """Return a JPEG crop of the sighting. With `since` or `until`, the crop comes from within that period."""
    tracklet_id = get_first_tracklet_id(sighting)
    if browser.selection.since or browser.selection.until:
        sightings = browser.load_person(get_person_id(gallery.database, tracklet_id) or 0).sightings
        jpeg = next(
            (
                candidate.thumbnail
                for candidate in sightings
                if any(part.tracklet == tracklet_id for part in candidate.parts)
            ),
            None,
        )
    else:
        jpeg = load_crop(gallery.database, tracklet_id)
    if not jpeg:
        raise HTTPException(404, f"Sighting {sighting} has no thumbnail.")
    return Response(jpeg, media_type="image/jpeg")


@router.post("/search", tags=["people"], openapi_extra=PHOTO_BODY)
def search(search_result: SearchDependency, gallery: GalleryDependency) -> Json:
    """Search by the image file in the request body. Return the query `box` and the `matches`, best first."""
    return {
        "box": [round(edge, 1) for edge in search_result.photo.box.tolist()],
        "matches": [serialise_person(gallery.database, match) for match in search_result.matches],
    }


@router.get("/events", tags=["events"], response_class=StreamingResponse)
async def events(
    service: ServiceDependency,
    after: Cursor = None,
    follow: bool = True,
    last_event_id: Annotated[int | None, Header(ge=0, lt=ID_LIMIT)] = None,
) -> Response:
    """Stream server-sent events, starting after the `sequence` number in Last-Event-ID or `after`.

    Without either, the stream starts with the next new event. If `follow` is false, it ends at the latest event.
    """
    stream = stream_events(service, after if last_event_id is None else last_event_id, follow)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
