"""The fragments and data that the page's scripts request: counts, timelines, dialogs and search results."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.responses import HTMLResponse, JSONResponse

from mslg.runtime.gallery.editing import require_people
from mslg.runtime.gallery.queries.browsing import Filter, find_person_ids
from mslg.runtime.gallery.queries.people import Person, get_name
from mslg.runtime.gallery.queries.sighting_index import is_dated, list_people_by_activity
from mslg.runtime.gallery.queries.summaries import PersonSighting
from mslg.runtime.results.presenter import format_colour
from mslg.service.counts import compute_counts
from mslg.service.page.context import PageContext, PageDependency, compute_page_version
from mslg.service.page.views import QueryId, load_similar_people
from mslg.service.requests import ID_LIMIT, Seconds, ServiceDependency, UnfilteredSearchDependency
from mslg.service.state import Service

router = APIRouter(prefix="/parts", include_in_schema=False)
_MAX_TIMELINE_SIGHTINGS = 1000  # more are sent as counts
_PICKER_SIZE = 12
_DIALOG_SIGHTING_COUNT = 8
_REFRESH_INTERVAL_S = 10.0


def load_page_indexes(service: Service) -> None:
    """Load what views and searches read from memory."""
    with service.open_gallery() as gallery:
        service.page_cache.sighting_index.find_sightings(gallery.database, service.site, Filter())
    service.page_cache.refresh_appearances()
    with service.borrow_search_gallery() as gallery:
        gallery.preload_search_index()


def preload_page(service: Service, report_healthy: Callable[[], object]) -> None:
    """Load the page's indexes, so that no request waits for them, and then follow erasures and site file edits."""
    load_page_indexes(service)
    while True:
        service.page_cache.refresh_appearances()
        with service.borrow_search_gallery() as gallery:
            gallery.release_erased_embeddings()
        service.reload_regions_if_changed()
        report_healthy()
        if service.stop.wait(_REFRESH_INTERVAL_S):
            return


@router.get("/version")
def get_version(service: ServiceDependency) -> dict[str, str]:
    service.reload_regions_if_changed()
    return {"version": compute_page_version(service)}


@router.get("/counts")
def render_counts(page: PageDependency, detail: Literal["figures", "all"] = "all") -> HTMLResponse:
    counts = compute_counts(page.service, page.database, page.criteria)
    return page.render("parts/counts.html", counts=counts, detail=detail)


@router.get("/timeline")
def list_timeline_items(
    page: PageDependency,
    dated: bool,
    start_s: Seconds,
    end_s: Seconds,
    origin_s: Seconds,
    step_s: Annotated[int, Query(ge=1, le=10**10)],
    id: Annotated[int | None, Query(ge=1, lt=ID_LIMIT)] = None,
) -> JSONResponse:
    """Return the sightings from `start_s` to `end_s`, or their counts in bins of `step_s` if there are too many.

    Bins are aligned to `origin_s`. `id` restricts the sightings to one person.
    """
    rows = (page.make_person_loader(id) if id else page.filtered).rows
    rows = rows.compress((is_dated(rows) == dated) & (rows["end_s"] >= start_s) & (rows["start_s"] <= end_s))
    if len(rows) <= _MAX_TIMELINE_SIGHTINGS:
        return JSONResponse([_describe_row(page, row) for row in rows])
    bin_indices = (np.maximum(rows["start_s"], start_s) - origin_s) // step_s
    keys = bin_indices * (rows["camera"].max() + 1) + rows["camera"]
    order = np.argsort(keys, kind="stable")
    first_indices = np.flatnonzero(np.diff(keys[order], prepend=-np.inf))
    columns = {
        "camera": [page.get_camera_name(row) for row in rows[order[first_indices]]],
        "count": np.diff(first_indices, append=len(rows)).tolist(),
        "start_s": np.minimum.reduceat(rows["start_s"][order], first_indices).tolist(),
        "end_s": np.maximum.reduceat(rows["end_s"][order], first_indices).tolist(),
    }
    return JSONResponse([dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)])


def _describe_row(page: PageContext, row: np.void) -> dict[str, Any]:
    """Return the keys of `Presenter.describe_sighting` that a timeline needs. The player requests the others."""
    identity = int(row["person"])
    return {
        "id": int(row["id"]),
        "identity": identity,
        "label": Person(identity, get_name(page.database, identity) or "", []).label,
        "colour": format_colour(identity),
        "camera": page.get_camera_name(row),
        "doubtful": bool(np.isfinite(row["log_odds"])),
        "start_s": float(row["start_s"]),
        "end_s": float(row["end_s"]),
    }


def _find_sighting(page: PageDependency, id: QueryId, sighting: QueryId) -> PersonSighting:
    """Return the sighting of person `id`, clipped to the period if it overlaps that."""
    for criteria in (replace(page.criteria, text="", tag=""), Filter()):
        loader = page.make_loader(criteria, id)
        for person_sighting in loader.load_sightings(loader.rows[loader.rows["id"] == sighting]):
            return person_sighting
    raise HTTPException(404, "This sighting has been changed or erased meanwhile.")


SightingDependency = Annotated[PersonSighting, Depends(_find_sighting)]


@router.get("/sighting")
def get_sighting(page: PageDependency, person_sighting: SightingDependency) -> dict[str, Any]:
    _, sighting = person_sighting
    presenter = page.presenter
    return {"spans": presenter.list_playback_spans(sighting), "crops": presenter.load_crop_urls([sighting], 4)}


@router.get("/identify")
def render_identified_person(page: PageDependency, id: QueryId) -> HTMLResponse:
    """Render the person whose outline was clicked, and those who resemble them."""
    require_people(page.database, [id])
    similar = load_similar_people(page, id, 3)
    return page.render("parts/identified.html", person=page.unfiltered.load_summary(id), similar=similar)


@router.post("/search")
def render_photo_matches(page: PageDependency, result: UnfilteredSearchDependency) -> HTMLResponse:
    """Render the matches in the whole gallery, with those that have no sighting in the filter apart."""
    matches, other_matches = [], []
    for match in result.matches:
        if (summary := page.filtered.load_summary(match.identity)).sightings:
            matches.append((summary, match.score))
        else:
            other_matches.append((page.unfiltered.load_summary(match.identity), match.score))
    return page.render("parts/photo_matches.html", photo=result.photo, matches=matches, other_matches=other_matches)


@router.get("/merge-picker")
def render_merge_picker(page: PageDependency, id: QueryId, find: str = "") -> HTMLResponse:
    """Render the people who may be merged with `id`: those who match `find`, or else the most similar ones."""
    require_people(page.database, [id])
    candidates: list[tuple[Person, float | None]] = []
    matching_ids: Collection[int] | None
    if (matching_ids := find_person_ids(page.database, Filter(text=find))) is None:
        candidates += load_similar_people(page, id, _PICKER_SIZE)
        matching_ids = list_people_by_activity(page.unfiltered.rows[: 20 * _PICKER_SIZE]).tolist()
    listed_ids = {id, *(person.identity for person, _ in candidates)}
    other_ids = [other for other in matching_ids if other not in listed_ids and page.get_person_version(other)]
    candidates += [(page.unfiltered.load_summary(other), None) for other in other_ids[: _PICKER_SIZE - len(candidates)]]
    person = page.unfiltered.load_summary(id)
    return page.render("parts/merge_picker.html", person=person, candidates=candidates, find=find)


@router.get("/merge")
def render_merge_preview(
    page: PageDependency, id: Annotated[list[int], Query(min_length=2, max_length=50)], keep: int | None = None
) -> HTMLResponse:
    """Render the preview of a merge into `keep`, which defaults to the lowest id that has a name, or the lowest id."""
    require_people(page.database, id)
    ids = sorted(set(id), key=lambda identity: (identity != keep, not get_name(page.database, identity), identity))
    preview = page.gallery.preview_merge(*ids)  # first, so that the versions are no newer than the pictures
    people = [page.unfiltered.load_summary(identity, _DIALOG_SIGHTING_COUNT) for identity in sorted(ids)]
    return page.render("parts/merge.html", preview=preview, people=people)


@router.get("/split")
def render_split_form(page: PageDependency, person_sighting: SightingDependency) -> HTMLResponse:
    """Render the tracklets of one sighting, of which some can be split off."""
    person, sighting = person_sighting
    parts = {part.tracklet: part for part in sighting.visible_parts}
    tracklets = {id: replace(sighting, visible_parts=(part,)) for id, part in parts.items()}
    return page.render("parts/split.html", person=person, sighting=sighting, tracklets=tracklets)


@router.get("/forget")
def render_forget_question(page: PageDependency, id: QueryId) -> HTMLResponse:
    require_people(page.database, [id])
    version = page.get_person_version(id)  # first, so that it is no newer than the pictures
    rows = page.unfiltered.find_person_rows(id)
    # An even sample also shows anyone who was merged in, unless they have very few of the sightings.
    sample = rows[np.unique(np.linspace(0, len(rows) - 1, min(len(rows), 3 * _DIALOG_SIGHTING_COUNT)).astype(int))]
    person, sightings = page.unfiltered.load_summary(id), page.unfiltered.load_sightings(sample)
    return page.render("parts/forget.html", person=person, sightings=sightings, version=version)


@router.get("/enroll")
def render_enrolment_form(page: PageDependency) -> HTMLResponse:
    return page.render("parts/enroll.html")
