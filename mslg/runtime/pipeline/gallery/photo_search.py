"""Search of a gallery by a query photo."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mslg.arrays import convert_to_rgb, convert_to_table
from mslg.config import Site
from mslg.errors import MslgError
from mslg.geometry import get_centres, get_sizes, is_visible
from mslg.images import crop_image, read_image
from mslg.rerank import l2_normalize
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.editing import count_people
from mslg.runtime.gallery.queries import embeddings
from mslg.runtime.gallery.queries.browsing import Filter
from mslg.runtime.gallery.queries.people import Match, load_person
from mslg.runtime.gallery.queries.selection import Selection
from mslg.runtime.gallery.recordings import RecordingFilter, find_recording_ids, load_recordings
from mslg.runtime.gallery.tracklets import list_recording_ids
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.search_index import SearchIndex
from mslg.runtime.pipeline.models import Models
from mslg.runtime.results.contents import Photo

log = logging.getLogger(__name__)
_MAX_CROP_WIDTH, _MIN_CROP_ASPECT_RATIO = 480, 1.4  # pixels; height divided by width


def locate_person_in_photo(
    photo: Path | str | np.ndarray,
    models: Models,
    box: Sequence[float] | None = None,
    point: Sequence[float] | None = None,
) -> Photo:
    """Return the image with the box of the query person.

    Without `box`, a narrow, upright image is treated as a crop of one person. In other images the detector runs, and
    the largest detection is the default. A portrait image with no detections is also treated as a crop.

    Args:
        photo: An image file or an RGB array (height, width, 3).
        models: Supplies the detector.
        box: The person's left, top, right and bottom, in pixels.
        point: An (x, y) position in pixels. Of the detections that contain it, the one whose centre is nearest
            horizontally is selected.
    """
    name = str(photo) if isinstance(photo, Path | str) else "The photo"
    image = read_image(photo) if isinstance(photo, Path | str) else convert_to_rgb(photo, name)
    height, width, _ = image.shape
    if box is not None:
        corners = np.array([box], float)
        if corners.shape != (1, 4) or not np.isfinite(corners).all() or not is_visible(corners, image.shape).all():
            raise MslgError(
                f"{name}: box must be (left, top, right, bottom) within the {width}x{height} image: got {box}."
            )
        return Photo(image, corners[0])
    full_image = Photo(image, np.array([0, 0, width, height]))
    if height >= _MIN_CROP_ASPECT_RATIO * width and width < _MAX_CROP_WIDTH:
        return full_image
    detections = models.detector.detect([image])[0].filter_visible(image.shape).xyxy
    if point is not None:
        detections = detections[((detections[:, :2] <= point) & (point <= detections[:, 2:])).all(1)]
        if not len(detections):
            raise MslgError(f"No person was detected at point {point}.")
        return Photo(image, detections[np.abs(get_centres(detections) - point)[:, 0].argmin()])
    if len(detections) > 1:
        log.info(f"{name} shows {len(detections)} people; searching for the largest. Crop it to choose another.")
    if not len(detections) and height <= width:
        raise MslgError(f"{name}: no person was detected. Crop it to one person, from head to feet.")
    return Photo(image, detections[get_sizes(detections).prod(1).argmax()]) if len(detections) else full_image


def is_embedding(query: object) -> bool:
    """Return whether a search query is a list or a one-dimensional array or tensor, and so not an image."""
    return isinstance(query, list | tuple) or getattr(query, "ndim", None) == 1


def parse_query_embedding(query: object, embedding_size: int) -> np.ndarray:
    """Return `query` as an L2-normalised float32 vector, or raise MslgError if it cannot be the model's output."""
    vector = convert_to_table(query, "The embedding")
    if vector.shape != (embedding_size,) or not np.isfinite(vector).all() or not vector.any():
        raise MslgError(
            f"The embedding must be a finite, non-zero vector of {embedding_size} values from the gallery's model: "
            f"got shape {vector.shape}."
        )
    return l2_normalize(vector).astype(np.float32)


def embed_photo(photo: Photo, models: Models) -> np.ndarray:
    """Return the L2-normalised sum of the embeddings of the person's crop and its horizontal flip."""
    crop = crop_image(photo.rgb, photo.box)
    return l2_normalize(models.embedder.embed([crop, crop[:, ::-1]]).sum(0))


class Searcher:
    """Searches a gallery through an in-memory index, which holds the recordings that earlier searches covered.

    After a write by any connection, only the recordings that it changed are loaded again.
    """

    def __init__(self, database: Database, config: IdentityConfig | None = None) -> None:
        self._database = database
        self._index = SearchIndex(config or IdentityConfig())
        self._loaded_ids: set[int] = set()
        self._last_change = embeddings.get_last_change(database)

    def discard_changed_recordings(self) -> None:
        """Remove from the index the recordings that have changed since they were loaded, such as by an erasure."""
        last_change = embeddings.get_last_change(self._database)  # first, so that a concurrent change is not missed
        changed_ids = embeddings.find_changed_recordings(self._database, self._last_change)
        self._index.remove_recordings(changed_ids)
        self._loaded_ids.difference_update(changed_ids)
        self._last_change = last_change

    def load_recordings(self, recording_ids: Iterable[int]) -> None:
        """Bring the index up to date for `recording_ids`."""
        self.discard_changed_recordings()
        missing_ids = sorted(set(recording_ids) - self._loaded_ids)
        for batch in embeddings.iterate_recording_batches(self._database, missing_ids):
            self._index.add_recordings(batch)
            self._loaded_ids.update(recording.id for recording in batch)

    def search_selection(self, query: np.ndarray, selection: Selection) -> list[Match]:
        """Return the people who match the embedding `query` and have a sighting in `selection`, best first."""
        period_s = RecordingFilter.from_datetimes((), selection.since, selection.until).period_s
        return self._load_matches(self._score_people(query, list(selection.recordings), period_s), selection)

    def search_filter(self, query: np.ndarray, criteria: Filter, site: Site) -> list[Match]:
        """Like `search_selection`, for the cameras and period of `criteria`. Only the matches' recordings are built."""
        database, recording_filter = self._database, criteria.get_recording_filter()
        scores = self._score_people(query, find_recording_ids(database, recording_filter), recording_filter.period_s)
        with database.transaction(write=False):
            recording_ids = find_recording_ids(database, recording_filter, among=list_recording_ids(database, scores))
            selection = Selection(load_recordings(database, recording_ids), criteria.since, criteria.until, site)
            return self._load_matches(scores, selection)

    def _score_people(
        self, query: np.ndarray, recording_ids: list[int], period_s: tuple[float, float] | None
    ) -> dict[int, float]:
        self.load_recordings(recording_ids)
        return self._index.search(query, count_people(self._database), recording_ids, period_s)

    def _load_matches(self, scores: dict[int, float], selection: Selection) -> list[Match]:
        with self._database.transaction(write=False):
            people = [load_person(self._database, identity, selection) for identity in scores]
        return [Match(**vars(person), score=scores[person.identity]) for person in people if person.sightings]
