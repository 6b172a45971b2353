"""State that the service's threads share."""

import logging
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mslg.config import Site, SiteCamera, load_site
from mslg.errors import MslgError
from mslg.runtime.gallery.database import VacuumPendingError
from mslg.runtime.pipeline.gallery.api import Gallery
from mslg.runtime.pipeline.models import ModelCache, ModelOptions
from mslg.runtime.results.count_index import CountIndex
from mslg.runtime.video.reader import get_file_state
from mslg.runtime.video.streams import Stream
from mslg.service.alerts.rules import require_alert_zones
from mslg.service.page.cache import PageCache
from mslg.service.site_editing import extract_regions

log = logging.getLogger(__name__)

VACUUM_JOB = "Scrub"  # the key in `errors` while erased data may remain in the gallery's files
_SITE_FILE_JOB = "Site file"


@dataclass
class Service:
    site_file: Path
    site: Site  # `site.gallery` is always set
    model_options: ModelOptions = field(default_factory=ModelOptions)
    model_cache: ModelCache = field(default_factory=ModelCache)  # shared by the cameras, the indexer and searches
    stop: threading.Event = field(default_factory=threading.Event)
    is_drained: threading.Event = field(default_factory=threading.Event)  # set once the last event is logged
    streams: Mapping[str, Stream] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # the message of each failing job, by job name
    count_index: CountIndex = field(default_factory=CountIndex)
    acknowledged_sequence: int = 0  # of the last event that the MQTT broker acknowledged
    site_file_lock: threading.RLock = field(default_factory=threading.RLock)
    # The last frame of each camera's newest file, after a key that identifies that frame.
    last_frames: dict[str, tuple[Hashable, np.ndarray | None]] = field(default_factory=dict)
    page_cache: PageCache = field(init=False)
    _site_file_state: str = ""
    _search_gallery: Gallery | None = None
    _search_lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        assert self.site.gallery
        self.page_cache = PageCache(self.site.gallery)

    def open_gallery(self) -> Gallery:
        """Open a new gallery connection, which the caller must close."""
        return Gallery(site=self.site, model_cache=self.model_cache, **vars(self.model_options))

    @contextmanager
    def borrow_search_gallery(self) -> Iterator[Gallery]:
        """Yield the shared gallery that keeps the models loaded. A lock serialises searches, bounding memory."""
        with self._search_lock:
            self._search_gallery = self._search_gallery or self.open_gallery()
            yield self._search_gallery

    def forget_person(self, gallery: Gallery, identity: int, version: str | None = None) -> int:
        """Erase a person, and return the number erased. A vacuum that remains pending is listed in `errors`.

        The retention job then runs it, without blocking the cameras. A stale `version` raises ConflictError.
        """
        try:
            forgotten_count = (
                gallery.forget(identity, versions={identity: version}) if version else gallery.forget(identity)
            )
        except VacuumPendingError as error:
            self.errors[VACUUM_JOB] = str(error)
            raise
        finally:
            self.page_cache.refresh_appearances()
            with self._search_lock:
                if self._search_gallery:
                    self._search_gallery.release_erased_embeddings()
        self.schedule_pending_vacuum(gallery)
        return forgotten_count

    def schedule_pending_vacuum(self, gallery: Gallery) -> None:
        """If a vacuum is pending, list it in `errors`, which makes the retention job run it."""
        if gallery.database.is_vacuum_pending():
            self.errors[VACUUM_JOB] = "The erased rows are zeroed, and the scrub is pending."

    def reload_regions(self) -> None:
        """Read the cameras' regions from the site file again. Its other settings apply only after a restart.

        While the file is invalid, or lacks a zone that a running alert rule needs, the regions are kept and `errors`
        says why.
        """
        with self.site_file_lock:
            self._site_file_state = get_file_state(self.site_file)
            try:
                saved_site, cameras = load_site(self.site_file), self.site.cameras
                new_cameras = {
                    name: cameras.get(name, SiteCamera()).model_copy(
                        update=dict(extract_regions(saved_site.get_regions(name)))
                    )
                    for name in cameras | saved_site.cameras
                }
                require_alert_zones(self.site, new_cameras)
            except MslgError as error:
                log.warning(f"{_SITE_FILE_JOB}: {error} Until then, the regions stay as they were.")
                self.errors[_SITE_FILE_JOB] = str(error)
            else:
                self.site.cameras = new_cameras
                self.errors.pop(_SITE_FILE_JOB, None)

    def reload_regions_if_changed(self) -> None:
        with self.site_file_lock:
            if get_file_state(self.site_file) != self._site_file_state:
                self.reload_regions()

    def close(self) -> None:
        self.page_cache.close()
        with self._search_lock:
            if self._search_gallery:
                self._search_gallery.close()
