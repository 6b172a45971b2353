"""Identity assignment, which converts the resolver's clusters to a gallery update, for stored and live tracklets."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

from mslg.runtime.gallery import tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import Assignment, IdentityUpdate, collect_person_ids
from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.resolver import Resolution, resolve_identities
from mslg.runtime.identity.revision import inherit_ids
from mslg.runtime.identity.similarity import GalleryIdentities
from mslg.runtime.identity.view_analysis import View, get_best_crop
from mslg.runtime.tracking.tracklet import Tracklet


class TrackletSource(Protocol):
    """A stored or live tracklet that is being resolved."""

    @property
    def tracklet(self) -> Tracklet:
        """Its current rows and weight, with the person that it had before this resolution."""

    @property
    def can_be_held(self) -> bool:
        """Whether later footage may continue it, so that it must not be dropped as a false positive yet."""

    def prepare_assignment(self, person: int | None, log_odds: float) -> Tracklet | None:
        """Return the record to write with `log_odds`, or None if it needs no write. `person` is None for a new id."""

    def get_stored_record(self) -> Tracklet | None:
        """Return its record in the gallery, or None if it has not been stored."""


def load_stored_crop(database: Database, tracklet: Tracklet) -> bytes | None:
    """Return the best JPEG crop of `tracklet`, which has either its crops or a gallery id, or None if it has none."""
    return get_best_crop(tracklet) or tracklets.load_crop(database, tracklet.id or 0)


def assign_identities(
    views: Sequence[View],
    sources: Mapping[Tracklet, Sequence[TrackletSource]],
    gallery_identities: GalleryIdentities,
    weights_hash: str,
    config: IdentityConfig,
    sft: bool = True,
) -> tuple[IdentityUpdate, dict[Hashable, Calibration]]:
    """Resolve the unassigned tracklets of `views`, and return the gallery update and each camera's calibration.

    Args:
        views: The tracklets to resolve, whose `person` is None, and those that keep their person as evidence.
        sources: The sources of each tracklet to resolve. One that spans several recordings has several.
        gallery_identities: The appearances of the gallery's people, excluding the tracklets in `views`.
        weights_hash: The hash of the weights that computed the embeddings.
        config: The thresholds and priors.
        sft: Whether to apply SFT to the tracklet graph.
    """
    resolution = resolve_identities(views, config, gallery_identities, sft)
    return build_update(resolution, views, sources, gallery_identities, weights_hash), resolution.calibrations


def build_update(
    resolution: Resolution,
    views: Sequence[View],
    sources: Mapping[Tracklet, Sequence[TrackletSource]],
    gallery_identities: GalleryIdentities,
    weights_hash: str,
) -> IdentityUpdate:
    """Return the gallery update that stores `resolution`. The other arguments are as for `assign_identities`.

    A new identity inherits the previous id of its tracklets, unless other tracklets still have that id. Each source
    is in at most one of the update's lists.
    """
    update = IdentityUpdate(weights_hash)
    accepted = []
    for identity in resolution.identities:
        identity_sources = [source for tracklet in identity.tracklets for source in sources[tracklet]]
        if identity.is_false_positive:
            rejected = update.held if any(source.can_be_held for source in identity_sources) else update.dropped
            rejected += filter(None, (source.get_stored_record() for source in identity_sources))
        else:
            accepted.append((identity, [source.tracklet for source in identity_sources]))

    previous_ids = collect_person_ids(source.tracklet for group in sources.values() for source in group)
    fixed_ids = collect_person_ids(tracklet for view in views for tracklet in view.tracklets)
    free_ids = {person for person in previous_ids - fixed_ids if person not in gallery_identities}
    inherited_ids = inherit_ids([[] if identity.person else previous for identity, previous in accepted], free_ids)
    for index, (identity, _) in enumerate(accepted):
        person = identity.person or inherited_ids.get(index)
        records = [
            record
            for tracklet, log_odds in zip(identity.tracklets, identity.log_odds, strict=True)
            for source in sources[tracklet]
            if (record := source.prepare_assignment(person, log_odds))
        ]
        if records:
            update.assignments.append(Assignment(person, records))
    return update
