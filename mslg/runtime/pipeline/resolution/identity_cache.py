"""The aggregate appearances of a gallery's people, cached for identity resolution."""

from collections.abc import Collection

import numpy as np

from mslg.runtime.gallery import identities
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries import modes
from mslg.runtime.identity.calibration import compute_contributions, remove_camera_offset
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.similarity import Appearance, GalleryIdentities


def compute_appearance(
    database: Database, person: int, config: IdentityConfig, excluded_tracklet_ids: Collection[int] = ()
) -> Appearance | None:
    """Return the aggregate appearance of the person's latest tracklets, or None if there are none.

    The tracklets whose ids are in `excluded_tracklet_ids` are excluded.
    """
    if not (
        rows := identities.load_recent_embeddings(
            database, person, config.max_tracklets_per_identity, excluded_tracklet_ids
        )
    ):
        return None
    *blobs, weights = zip(*rows, strict=True)
    embeddings, offsets = (np.frombuffer(b"".join(column), np.float32).reshape(len(rows), -1) for column in blobs)
    return Appearance(
        compute_contributions(remove_camera_offset(embeddings, offsets), np.array(weights)).sum(0), sum(weights)
    )


def update_appearances(database: Database, config: IdentityConfig) -> None:
    """Recompute stale appearances. The gallery stores one per person, so that a run need not read every tracklet."""
    if identities.list_stale_appearances(database):
        with database.transaction():
            person_ids = identities.list_stale_appearances(database)
            identities.set_appearances(
                database, {person: compute_appearance(database, person, config) for person in person_ids}
            )


class IdentityCache(GalleryIdentities):
    """An in-memory copy of the gallery's appearances, which `refresh` updates incrementally."""

    def __init__(self, database: Database, config: IdentityConfig | None = None) -> None:
        super().__init__()
        self._database, self._config = database, config or IdentityConfig()
        self._mode_weights: dict[int, tuple[float, float]] = {}  # by person id, until the appearance changes
        self._revisions: dict[int, int] = {}  # of the stored appearances that have been read, by person id

    def refresh(self) -> set[int]:
        """Read the stored appearances, and return the ids of the people whose appearance is new or changed.

        Stale appearances are skipped, so call `update_appearances` first.
        """
        # Revisions are compared for each person, because a number is reused after its only holder is erased.
        stored_revisions = identities.load_appearance_revisions(self._database)
        for person in (self.get_ids() | self._revisions.keys()) - stored_revisions.keys():
            self.discard(person)
            self._revisions.pop(person, None)
        unread = [
            revision for person, revision in stored_revisions.items() if revision > self._revisions.get(person, 0)
        ]
        changed_ids = set()
        for person, revision, appearance in (
            identities.read_appearances_since(self._database, min(unread) - 1) if unread else ()
        ):
            if revision > self._revisions.get(person, 0):
                self.set_appearance(person, appearance)
                self._revisions[person] = revision
                changed_ids.add(person)
        return changed_ids

    def discard(self, person: int) -> None:
        super().discard(person)
        self._mode_weights.pop(person, None)

    def load_mode_weights(self, person: int) -> tuple[float, float]:
        if person not in self._mode_weights:
            self._mode_weights[person] = modes.load_mode_weights(
                self._database, person, self._config.max_tracklets_per_identity
            )
        return self._mode_weights[person]

    def set_appearance(self, person: int, appearance: Appearance | None) -> None:
        """Set the person's cached appearance, or remove the person from the cache if `appearance` is None."""
        if appearance:
            self[person] = appearance
        else:
            self.discard(person)
