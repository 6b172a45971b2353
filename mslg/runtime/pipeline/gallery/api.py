"""The public Python API for querying and editing a gallery."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from mslg.config import Site, load_site
from mslg.errors import MslgError
from mslg.filesystem import make_absolute, replace_atomically
from mslg.rerank import l2_normalize
from mslg.runtime.detection.detector import Detector
from mslg.runtime.gallery import editing, history
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.enrolled_photos import list_enrolled_people
from mslg.runtime.gallery.identities import list_person_ids
from mslg.runtime.gallery.person_versions import require_versions
from mslg.runtime.gallery.queries.browsing import Filter
from mslg.runtime.gallery.queries.people import Match, Person, load_people, load_person
from mslg.runtime.gallery.queries.selection import Selection, select_recordings, validate_filter
from mslg.runtime.gallery.recordings import (
    Recording,
    RecordingFilter,
    find_recording_ids,
    has_indexed_content,
    list_recordings,
    load_recordings,
)
from mslg.runtime.gallery.tags import parse_tag
from mslg.runtime.gallery.tracklets import find_unresolved, list_recording_ids
from mslg.runtime.gallery.weights import get_weights_hash, require_weights
from mslg.runtime.pipeline.gallery import enrolment, erasing
from mslg.runtime.pipeline.gallery.dataset_export import export_dataset
from mslg.runtime.pipeline.gallery.description_search import DEFAULT_MATCH_LIMIT, find_described_people, is_description
from mslg.runtime.pipeline.gallery.editor import PeopleEditor
from mslg.runtime.pipeline.gallery.photo_search import (
    Searcher,
    embed_photo,
    is_embedding,
    locate_person_in_photo,
    parse_query_embedding,
)
from mslg.runtime.pipeline.gallery.reembedding import PREVIOUS_BUNDLED_WEIGHTS_HASHES, ensure_weights, reembed_gallery
from mslg.runtime.pipeline.models import ModelCache, ModelOptions, Models
from mslg.runtime.pipeline.resolution.stored import resolve_stored_tracklets
from mslg.runtime.results.clip import write_clip
from mslg.runtime.results.contents import Contents, Photo
from mslg.runtime.results.count_index import CountIndex
from mslg.runtime.results.counts import Counts
from mslg.runtime.results.writer import ResultDirectory
from mslg.runtime.video.result_names import make_result_names
from mslg.times import format_iso, parse_time

log = logging.getLogger(__name__)

CameraFilter = str | Sequence[str] | None
TimeBound = datetime | str | None
_MAX_LISTED_RECORDINGS = 20


class Gallery(PeopleEditor):
    """A gallery file. The models are loaded only by the methods that need them. `PeopleEditor` has more edits.

    Several methods take a filter. `camera` is a name or a sequence of names. `since` and `until` are datetimes or
    ISO 8601 strings. Without a UTC offset they are in the site's time zone, and a date alone includes that whole day.

    Args:
        path: The gallery file. Defaults to the site file's `gallery`, or else to people.db beside the site file.
        site: A site file.
        create: Whether to create an empty gallery if the file does not exist.
        model: The embedder's bundle or checkpoint. Defaults to the one that the gallery was indexed with.
        backend: The inference backend, as for `Embedder`.
        detector: The detector that locates the person in a full image, as for `reid`.
        detector_size, device_index, batch_size, model_cache: As for `reid`.
    """

    def __init__(
        self,
        path: Path | str | None = None,
        *,
        site: Site | Path | str | None = None,
        create: bool = False,
        model: Path | str | None = None,
        backend: str | None = None,
        detector: Path | str | None = None,
        detector_size: int | None = None,
        device_index: int = 0,
        batch_size: int | None = None,
        model_cache: ModelCache | None = None,
    ) -> None:
        site = load_site(site)
        if not (path := path or site.get_gallery_path()):
            raise MslgError("No gallery path was given. Pass --gallery or --site.")
        self._model_options = ModelOptions(model, backend, detector, detector_size, device_index, batch_size)
        self._exit_stack = ExitStack()
        database = Database(Path(path), create=create and not Path(path).exists())
        super().__init__(self._exit_stack.enter_context(closing(database)), site)
        self._model_cache = model_cache or self._exit_stack.enter_context(ModelCache())
        self._searcher = Searcher(self.database)
        self._count_index = CountIndex()

    def _parse_filter(self, camera: CameraFilter, since: TimeBound, until: TimeBound) -> Filter:
        """Return a query's validated filter, and warn if the query must omit unresolved tracklets."""
        zone = self._site.timezone
        criteria = Filter(
            [camera] if isinstance(camera, str) else camera or (),
            parse_time(since, zone) if since else None,
            parse_time(until, zone, end_of_day=True) if until else None,
        )
        validate_filter(self.database, criteria.cameras, criteria.since, criteria.until)
        self._warn_if_unresolved()
        return criteria

    def _warn_if_unresolved(self) -> None:
        if recording_count := len(find_unresolved(self.database)):
            log.warning(
                f"{self.database.name}: {recording_count:,} recording(s) have tracklets without ids, "
                "which are omitted. If the run that indexes them was killed, repeat it."
            )

    def _select_recordings(self, camera: CameraFilter, since: TimeBound, until: TimeBound) -> Selection:
        criteria = self._parse_filter(camera, since, until)
        return select_recordings(self.database, criteria.cameras, criteria.since, criteria.until, self._site)

    def people(
        self, *, camera: CameraFilter = None, since: TimeBound = None, until: TimeBound = None, thumbnails: bool = True
    ) -> list[Person]:
        """Return the people who have sightings within the filter, with those sightings, in order of id.

        Without a filter, people with no sightings, such as enrolled ones, are included.
        `thumbnails=False` leaves the thumbnails empty.
        """
        with self.database.transaction(write=False):
            selection = self._select_recordings(camera, since, until)
            selected_people = load_people(self.database, selection, thumbnails)
            remaining_ids = (
                []
                if camera or since or until
                else set(list_person_ids(self.database)) - {person.identity for person in selected_people}
            )
            all_people = selected_people + [
                load_person(self.database, identity, selection) for identity in remaining_ids
            ]
        return sorted(all_people, key=lambda person: person.identity)

    def search(
        self,
        photo: Path | str | np.ndarray,
        *,
        camera: CameraFilter = None,
        since: TimeBound = None,
        until: TimeBound = None,
        box: Sequence[float] | None = None,
    ) -> list[Match]:
        """Return the people within the filter who match `photo`, best first. The list is empty if nobody matches.

        `photo` is an image file or an RGB array (height, width, 3), and is either a crop or a full image. The query is
        the person in `box` (left, top, right, bottom, in pixels), or else the largest person in a full image.
        It may also be a one-dimensional embedding from the gallery's model. A string that names no file and does not
        look like a path is a description, as for `search_description`.
        """
        if box is None and is_description(photo):
            return self.search_description(str(photo), camera=camera, since=since, until=until)
        if not is_embedding(photo):
            return self.search_located(self.locate_person(photo, box), camera=camera, since=since, until=until)
        query = parse_query_embedding(photo, self._load_search_models().embedder.size)
        return self._searcher.search_filter(query, self._parse_filter(camera, since, until), self._site)

    def search_description(
        self,
        description: str,
        *,
        camera: CameraFilter = None,
        since: TimeBound = None,
        until: TimeBound = None,
        limit: int = DEFAULT_MATCH_LIMIT,
    ) -> list[Match]:
        """Return up to `limit` people within the filter who probably fit `description`, such as "red top, backpack".

        The best match is first, and `score` is the estimated probability that every term applies.
        """
        if get_weights_hash(self.database) in PREVIOUS_BUNDLED_WEIGHTS_HASHES:
            self._load_search_models()  # re-embeds the gallery
        criteria = self._parse_filter(camera, since, until)
        return find_described_people(self.database, description, criteria, self._site, limit)

    def locate_person(
        self, photo: Path | str | np.ndarray, box: Sequence[float] | None = None, point: Sequence[float] | None = None
    ) -> Photo:
        """Return the image and the query person's box. This is the first stage of `search`.

        `point` (x, y, in pixels) selects the detected person at that position.
        """
        return locate_person_in_photo(
            photo, self._model_cache.get_models(self._model_options.resolve_for_gallery(self.database)), box, point
        )

    def search_located(
        self, photo: Photo, *, camera: CameraFilter = None, since: TimeBound = None, until: TimeBound = None
    ) -> list[Match]:
        """Search for the person that `locate_person` returned. This is the second stage of `search`."""
        query = embed_photo(photo, self._load_search_models())
        return self._searcher.search_filter(query, self._parse_filter(camera, since, until), self._site)

    def load_detector(self) -> Detector:
        """Return the detector. Unlike a search, this does not need the gallery's embedder."""
        return self._model_cache.get_models(self._model_options).detector

    def _load_search_models(self) -> Models:
        """Return the models, after checking that the gallery holds the embedder's embeddings."""
        model_options = self._model_options.resolve_for_gallery(self.database)
        models = self._model_cache.get_models(model_options)
        if get_weights_hash(self.database):
            ensure_weights(self.database, models.embedder, model_options.model_path)
        return models

    def counts(self, *, camera: CameraFilter = None, since: TimeBound = None, until: TimeBound = None) -> Counts:
        """Return the visitor, zone, line and transition counts within the filter, as `GET /api/counts` does."""
        return self._count_index.compute_counts(self.database, self._site, self._parse_filter(camera, since, until))

    def report(
        self, out: Path | str, *, camera: CameraFilter = None, since: TimeBound = None, until: TimeBound = None
    ) -> list[Person]:
        """Write the result files for the filter to the directory `out`, and return the people in them."""
        selection = self._select_recordings(camera, since, until)
        directory = ResultDirectory(Path(out), self.database)
        files = {id: recording.path for id, recording in selection.recordings.items() if recording.path}
        for id, name in zip(files, make_result_names(list(files.values())), strict=True):
            selection.recordings[id] = replace(selection.recordings[id], name=name)
        with self.database.transaction(write=False):
            people = load_people(self.database, selection)
        directory.write(Contents(self.database, selection, people))
        return people

    def clip(
        self,
        identity: int,
        out: Path | str,
        *,
        blur: bool = True,
        camera: CameraFilter = None,
        since: TimeBound = None,
        until: TimeBound = None,
    ) -> float:
        """Write a person's sightings within the filter to the new MP4 file `out`, and return its duration in seconds.

        With `blur`, everything but the person is blurred, including anyone who overlaps their box.
        """
        if Path(out).exists():
            raise MslgError(f"{out} already exists. Choose another file.")
        editing.require_people(self.database, [identity])
        criteria = self._parse_filter(camera, since, until)
        person_recording_ids = list_recording_ids(self.database, [identity])
        recording_ids = find_recording_ids(self.database, criteria.get_recording_filter(), among=person_recording_ids)
        selection = Selection(load_recordings(self.database, recording_ids), criteria.since, criteria.until, self._site)
        person = load_person(self.database, identity, selection)
        if not person.sightings:
            raise MslgError(
                f"{person.label} has no sightings on the selected cameras in the selected period. Widen the filter."
            )
        with replace_atomically(Path(out), private=True) as file:
            return write_clip(self.database, selection, person, file, self.load_detector() if blur else None)

    def recordings(self) -> list[Recording]:
        """Return every indexed file and live session, in order of start time."""
        return list_recordings(self.database)

    def remove(self, *recordings: int | Path | str) -> int:
        """Delete recordings with their sightings, and the people who appear in no other and are not enrolled.

        Each of `recordings` is an id, a path or a file name. Returns the number of recordings deleted.
        """
        all_recordings = self.recordings()
        recording_ids = {self._find_recording_id(all_recordings, str(requested)) for requested in recordings}
        for id in recording_ids:
            erasing.remove_recording(self.database, id)
        self.database.vacuum_if_pending()
        return len(recording_ids)

    def _find_recording_id(self, recordings: Sequence[Recording], requested: str) -> int:
        """Return the id of the single recording whose id, path or name is `requested`, tried in that order."""
        path = make_absolute(Path(requested))
        matches = (
            [recording for recording in recordings if requested == str(recording.id)]
            or [recording for recording in recordings if requested == recording.label or recording.path == path]
            or [
                recording
                for recording in recordings
                if recording.path and requested in (recording.name, recording.path.name)
            ]
        )
        if len(matches) == 1:
            return matches[0].id
        if not matches:
            raise MslgError(
                f"{self.database.name} has no recording {requested}. Give its id from `mslg gallery recordings`."
            )
        candidate_lines = [
            f"\n  {recording.id}: {recording.camera} {format_iso(recording.start) or 'undated'}, "
            f"{recording.duration_s:.1f} s, {recording.label}"
            + (
                " (overwritten or deleted)"
                if recording.path and not has_indexed_content(self.database, recording)
                else ""
            )
            for recording in matches[-_MAX_LISTED_RECORDINGS:]
        ]
        raise MslgError(
            f"{self.database.name} has {len(matches)} recordings named {requested}. Which one? "
            f"Give its id from `mslg gallery recordings`:{''.join(candidate_lines)}"
        )

    def enroll(
        self, name: str, *photos: Path | str | np.ndarray, tags: Sequence[str] = (), box: Sequence[float] | None = None
    ) -> int:
        """Enroll a person from `photos`, so that later footage of them gets their id, and return that id.

        If someone already has exactly this `name`, the photos and `tags` are added to them. Otherwise, if the best
        match for the photos is a stored person without a name, that person is enrolled. Each photo, and `box` for a
        single photo, is as for `search`. Only the person's crop is stored.
        """
        if not (name := name.strip()) or not photos:
            raise MslgError("Enrolment needs a name and at least one photo.")
        if box is not None and len(photos) > 1:
            raise MslgError(f"box applies to a single photo: got {len(photos)} photos. Enroll them one at a time.")
        new_tags = [parse_tag(tag) for tag in ([tags] if isinstance(tags, str) else tags)]
        located_photos = [self.locate_person(photo, box) for photo in photos]
        model_options = self._model_options.resolve_for_gallery(self.database)
        embedder = self._model_cache.get_models(model_options).embedder
        ensure_weights(self.database, embedder, model_options.model_path)
        crops = enrolment.embed_crops(located_photos, embedder)
        query = l2_normalize(np.sum([crop.embedding for crop in crops], 0))
        matched_id = next((match.identity for match in self._searcher.search_filter(query, Filter(), self._site)), None)
        with self._transact_edit():
            require_weights(self.database, embedder.weights_hash)
            return enrolment.enroll_person(self.database, name, crops, new_tags, matched_id)

    def enrolled(self) -> list[int]:
        """Return the ids of the enrolled people, in ascending order."""
        return list_enrolled_people(self.database)

    def search_enrolled(self, identity: int) -> list[Match]:
        """Return the other people who match a person's enrolled photos, best first.

        If one of them is the same person, merge the two. Later footage may otherwise get the id that has no name.
        """
        editing.require_people(self.database, [identity])
        query = enrolment.compute_mean_embedding(self.database, identity)
        matches = self._searcher.search_filter(query, Filter(), self._site)
        return [match for match in matches if match.identity != identity]

    def forget(
        self,
        *identities: int,
        older_than_days: float | None = None,
        by_footage_time: bool = False,
        scrub: bool | None = None,
        versions: Mapping[int, str] | None = None,
    ) -> int:
        """Erase people, or expired sightings, from the file's bytes. Returns the number of people deleted.

        This cannot be undone, and erases their edits from the undo history. Enrolled people do not expire.

        Args:
            identities: The ids of the people to erase.
            older_than_days: Also erase sightings older than this. Age counts from the footage's time if the recording
                is dated, and otherwise from when they were indexed.
            by_footage_time: Count from the footage's time also for sightings that were stored in gallery format 3
                or earlier, which otherwise age from when they were indexed.
            scrub: Whether to call `scrub` afterwards. By default it is called, except for `identities` in a gallery
                of more than 32 MB, where it takes seconds. A warning then reports that it is pending.
            versions: The expected versions by person id. If one differs, `ConflictError` is raised.
        """
        with self.database.transaction():
            require_versions(self.database, versions)
            editing.require_people(self.database, identities)
            editing.pin_people(self.database, identities)  # so that resolution cannot reassign their sightings
            for identity in identities:
                history.erase_person(self.database, identity)  # so that no undo can take sightings away meanwhile
        if identities:
            resolve_stored_tracklets(self.database)  # a killed run may have left some of their tracklets unresolved
        for identity in set(identities):
            erasing.forget_person(self.database, identity)
        forgotten_count = len(set(identities))
        if older_than_days is not None:
            cutoff_s = time.time() - 86400 * older_than_days
            forgotten_count += erasing.forget_expired(self.database, cutoff_s, by_footage_time)
        self.release_erased_embeddings()
        if scrub or (scrub is None and older_than_days is not None):
            self.scrub()
        elif scrub is None:
            self._scrub_if_quick()
        else:
            self.database.checkpoint()
        return forgotten_count

    def preload_search_index(self) -> None:
        """Load every embedding into the in-memory search index now. Otherwise the first search by photo does."""
        self._searcher.load_recordings(find_recording_ids(self.database, RecordingFilter()))

    def release_erased_embeddings(self) -> None:
        """Remove erased people from the in-memory search index now. Otherwise the next search does."""
        self._searcher.discard_changed_recordings()

    def scrub(self) -> None:
        """Rewrite the file if an erasure is pending. Erased rows are zeroed, but older copies of them may remain."""
        self.database.vacuum_if_pending()

    def reembed(self) -> None:
        """Recompute the embeddings from the stored crops with `model`, or else with the bundled model.

        Ids and names are preserved.
        """
        reembed_gallery(
            self.database, self._model_cache.get_models(self._model_options).embedder, self._model_options.model_path
        )

    def export(self, folder: Path | str) -> int:
        """Write the crops to the new directory `folder`, as a dataset for `mslg train`. Returns the image count."""
        self._warn_if_unresolved()
        return export_dataset(self.database, Path(folder))

    def close(self) -> None:
        self._exit_stack.close()

    def __enter__(self) -> "Gallery":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
