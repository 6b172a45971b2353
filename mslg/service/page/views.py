"""The page's views. Each is a whole document, whose URL holds the filter."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from itertools import groupby, islice
from typing import Annotated, Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from mslg.errors import MslgError
from mslg.runtime.gallery.enrolled_photos import list_enrolled_people
from mslg.runtime.gallery.identities import get_current_id
from mslg.runtime.gallery.queries.browsing import find_person_ids
from mslg.runtime.gallery.queries.sighting_index import is_dated, list_people_by_activity
from mslg.runtime.gallery.queries.summaries import PersonSighting, PersonSummary, SummaryLoader
from mslg.runtime.pipeline.gallery.description_search import (
    DEFAULT_MATCH_LIMIT,
    list_search_terms,
    require_matching_weights,
    score_described_people,
)
from mslg.service.alerts.routes import list_recent_alerts
from mslg.service.errors import describe_error
from mslg.service.page.camera_status import get_camera_status
from mslg.service.page.context import PageContext, PageDependency
from mslg.service.requests import ID_LIMIT
from mslg.service.site_editing import compute_regions_version, extract_regions

router = APIRouter(include_in_schema=False)
QueryId = Annotated[int, Query(ge=1, lt=ID_LIMIT)]
Offset = Annotated[int, Query(ge=0, le=10**9)]
PAGE_SIZE = 48
_NEWEST_SIGHTING_COUNT = 36
_ALERT_COUNT = 4
_MAX_PATH_STEPS = 12
_SIMILAR_COUNT = 6
_HEADER_SIGHTING_COUNT = 8  # whose crops represent a person
_HISTORY_LENGTH = 100


class PathStep(NamedTuple):
    """A run of one person's consecutive sightings on one camera."""

    first: PersonSighting
    sighting_count: int
    gap_s: float | None  # since the previous step ended; None for the first, or if either is undated


def _register_view(path: str, name: str) -> Callable[[Callable[..., dict[str, Any]]], Callable[..., HTMLResponse]]:
    """Return a decorator that serves the template `name` at `path`, with the variables that its function returns."""

    def register(load_variables: Callable[..., dict[str, Any]]) -> Callable[..., HTMLResponse]:
        @wraps(load_variables)
        def render_view(page: PageContext, **parameters: Any) -> HTMLResponse:
            if page.period_error:
                return page.render("layout.html", 400, view=name, view_parameters=parameters)
            variables = load_variables(page, **parameters)
            return page.render(f"{name}.html", view=name, view_parameters=parameters, **variables)

        return router.get(path, response_model=None)(render_view)

    return register


@_register_view("/", "overview")
def load_overview(page: PageDependency) -> dict[str, Any]:
    rows = page.filtered.rows
    cameras = [name for name in page.cameras if name in (page.criteria.cameras or page.cameras)]
    return {
        "cameras": [get_camera_status(page, name) for name in cameras],
        "timelines": page.list_timelines(rows),
        "newest": page.filtered.load_sightings(rows[:_NEWEST_SIGHTING_COUNT]),
        "sighting_count": len(rows),
        "alerts": list_recent_alerts(page.database, _ALERT_COUNT) if page.service.site.alerts else [],
        "job_errors": {job: describe_error(error, page.service) for job, error in page.service.errors.copy().items()},
    }


@_register_view("/people", "people")
def load_people(page: PageDependency, offset: Offset = 0) -> dict[str, Any]:
    """List the people in the filter, the latest activity first, and then known people without a sighting in it."""
    person_ids = list_people_by_activity(page.filtered.rows)
    offset = _clamp_offset(offset, len(person_ids))
    if (known_ids := find_person_ids(page.database, page.criteria)) is None:
        known_ids = set(list_enrolled_people(page.database))
    absent_ids = [id for id in sorted(known_ids - set(person_ids.tolist())) if get_current_id(page.database, id) == id]
    return {
        "people": [page.filtered.load_summary(id) for id in person_ids[offset : offset + PAGE_SIZE].tolist()],
        "pagination": {"offset": offset, "size": PAGE_SIZE, "total": len(person_ids)},
        "absent_people": [page.unfiltered.load_summary(id) for id in absent_ids[:PAGE_SIZE]],
        "absent_count": len(absent_ids),
    }


@_register_view("/person", "person")
def load_person(page: PageDependency, id: QueryId, offset: Offset = 0) -> dict[str, Any]:
    if not (identity := get_current_id(page.database, id)):
        return {"person": None, "requested_id": id}
    version = page.get_person_version(identity)  # first, so that it is no newer than what is shown
    loader = page.make_person_loader(identity)
    offset = _clamp_offset(offset, len(loader.rows))
    path, step_count = _build_path(loader)
    return {
        "person": page.unfiltered.load_summary(identity, _HEADER_SIGHTING_COUNT),
        "requested_id": id,
        "version": version,
        "path": path,
        "step_count": step_count,
        "timelines": page.list_timelines(loader.rows),
        "sightings": loader.load_sightings(loader.rows[offset : offset + PAGE_SIZE]),
        "pagination": {"offset": offset, "size": PAGE_SIZE, "total": len(loader.rows)},
        "similar": load_similar_people(page, identity, _SIMILAR_COUNT),
    }


@_register_view("/search", "search")
def load_search(page: PageDependency, description: Annotated[str, Query(max_length=500)] = "") -> dict[str, Any]:
    variables: dict[str, Any] = {"description": description, "terms": [], "matches": None}
    try:
        require_matching_weights(page.database)
        variables["terms"] = list_search_terms()
        if description.strip():
            variables["matches"] = _search_by_description(page, description)
    except MslgError as error:
        variables["error"] = describe_error(str(error), page.service)
    return variables


@_register_view("/review", "review")
def load_review(page: PageDependency, skipped: Offset = 0) -> dict[str, Any]:
    """Offer the low-confidence sighting that follows the `skipped` ones, in order of rising confidence."""
    loader = page.make_loader(replace(page.criteria, doubtful=True))
    rows = loader.rows[np.lexsort((loader.rows["id"], loader.rows["log_odds"]))]
    variables: dict[str, Any] = {"skipped": min(skipped, len(rows)), "total": len(rows)}
    for person, sighting in loader.load_sightings(rows[skipped : skipped + 1]):
        variables["version"] = page.get_person_version(person.identity)
        other_rows = page.unfiltered.find_person_rows(person.identity)
        other_rows = other_rows[other_rows["id"] != sighting.id]
        confident_rows = other_rows[np.isinf(other_rows["log_odds"])]
        others = page.unfiltered.load_sightings((confident_rows if len(confident_rows) else other_rows)[:3])
        variables |= {"person": person, "sighting": sighting, "references": [other for _, other in others]}
        if not others and not page.list_photo_ids(person.identity):  # it may belong to the most similar other person
            variables["candidate"] = next((other for other, _ in load_similar_people(page, person.identity, 1)), None)
    return variables


@_register_view("/counts", "counts")
def load_counts(page: PageDependency) -> dict[str, Any]:
    return {"cameras": [get_camera_status(page, name) for name in page.criteria.cameras or page.cameras]}


@_register_view("/cameras", "cameras")
def load_cameras(page: PageDependency, name: str = "") -> dict[str, Any]:
    if not (names := [known for known in (name, *page.criteria.cameras, *page.cameras) if known in page.cameras]):
        return {"camera": None}
    regions = extract_regions(page.service.site.get_regions(names[0]))
    return {
        "camera": get_camera_status(page, names[0]),
        "regions": regions.model_dump(mode="json"),
        "regions_version": compute_regions_version(regions),
    }


@_register_view("/history", "history")
def load_history(page: PageDependency) -> dict[str, Any]:
    return {"edits": page.gallery.history(_HISTORY_LENGTH)}


def load_similar_people(page: PageContext, identity: int, max_count: int) -> list[tuple[PersonSummary, float]]:
    """Return the people who most resemble `identity`, or else its enrolled photos, each with their similarity."""
    similarities = page.service.page_cache.find_similar_people(page.database, identity, max_count)
    if page.list_photo_ids(identity) and not len(page.unfiltered.find_person_rows(identity)):
        with page.service.borrow_search_gallery() as gallery:
            similarities = {match.identity: match.score for match in gallery.search_enrolled(identity)[:max_count]}
    return [(page.unfiltered.load_summary(id), similarity) for id, similarity in similarities.items()]


def _search_by_description(page: PageContext, description: str) -> list[tuple[PersonSummary, float]]:
    criteria = page.criteria
    loader = page.make_loader(replace(criteria, text="", tag=""))
    scores = score_described_people(page.database, description, criteria, DEFAULT_MATCH_LIMIT)
    summaries = ((loader.load_summary(identity), score) for identity, score in scores.items())
    return list(islice(((summary, score) for summary, score in summaries if summary.sightings), DEFAULT_MATCH_LIMIT))


def _build_path(loader: SummaryLoader) -> tuple[list[PathStep], int]:
    """Return the last `_MAX_PATH_STEPS` steps of the person in `loader`, in order of time, and the number of steps."""
    rows = loader.rows
    rows = rows[np.lexsort((rows["start_s"], np.where(is_dated(rows), np.inf, rows["recording"])))]
    runs = [list(run) for _, run in groupby(rows, lambda row: row["camera"])]
    steps: list[PathStep] = []
    previous_end_s: float | None = None
    for run in runs[-_MAX_PATH_STEPS:]:
        is_dated_run = bool(is_dated(run[0]))
        gap_s = max(run[0]["start_s"] - previous_end_s, 0) if is_dated_run and previous_end_s else None
        steps += [PathStep(first, len(run), gap_s) for first in loader.load_sightings(run[:1])]
        previous_end_s = max(row["end_s"] for row in run) if is_dated_run else None
    return steps, len(runs)


def _clamp_offset(offset: int, total: int) -> int:
    """Return `offset`, or that of the last page if it is past the end."""
    return offset if offset < total else max(total - 1, 0) // PAGE_SIZE * PAGE_SIZE
