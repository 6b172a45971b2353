"""Search of a gallery by a description of clothing and bags. It reads stored embeddings, and loads no network."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from mslg.config import Site
from mslg.errors import MslgError
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import list_stale_appearances
from mslg.runtime.gallery.queries import appearances
from mslg.runtime.gallery.queries.browsing import Filter, PeopleBrowser
from mslg.runtime.gallery.queries.people import Match
from mslg.runtime.gallery.recordings import RecordingFilter
from mslg.runtime.gallery.weights import get_weights_hash
from mslg.runtime.identity.attribute_head import load_attribute_head
from mslg.runtime.identity.descriptions import TERMS, parse_description

log = logging.getLogger(__name__)

DEFAULT_MATCH_LIMIT = 20
_SHORTLIST_MARGIN = 100  # people who are scored from their tracklets, beyond the number requested
_MAX_FILTERED_PEOPLE = 8000  # above this, ranking everyone is faster than listing the people within the filter
_MAX_TRACKLETS_PER_PERSON = 32
_PATH_PATTERN = re.compile(r"[/\\]|\.\w+$")  # a directory separator or a file extension


def list_search_terms() -> list[str]:
    """Return the terms that a description may contain, such as "red top"."""
    return list(TERMS)


def is_description(query: object) -> bool:
    """Return whether a search query is a string that neither names a file nor looks like a mistyped path."""
    # Unlike Path.is_file before Python 3.14, os.path.isfile accepts a string that is too long to be a file name.
    return isinstance(query, str) and not _PATH_PATTERN.search(query) and not os.path.isfile(query)  # noqa: PTH113


def require_matching_weights(database: Database) -> None:
    """Raise `MslgError` if the gallery's embeddings are not from the weights that the attribute head was trained on."""
    if get_weights_hash(database) not in (None, load_attribute_head().weights_hash):
        raise MslgError(
            f"{database.name} was indexed with other weights, and search by description needs the bundled embedder's. "
            f"Search by photo, or convert a copy of the gallery with `mslg gallery reembed --gallery COPY`."
        )


def score_described_people(database: Database, description: str, criteria: Filter, limit: int) -> dict[int, float]:
    """Return the scores, by id and best first, of people within `criteria` who probably fit `description`.

    A score is the estimated probability that every term applies, from the person's tracklets within `criteria`. More
    than `limit` people may be returned, so that the caller can drop those whom ignored regions hide.
    """
    terms = parse_description(description)
    if not isinstance(limit, int | np.integer) or limit < 1:
        raise MslgError(f"limit must be a positive integer: got {limit!r}.")
    with database.transaction(write=False):  # so that the gallery cannot be re-embedded after its weights are checked
        require_matching_weights(database)
        scorer = _PersonScorer(database, terms, criteria.get_recording_filter())
        scores = scorer.score_shortlist(limit + _SHORTLIST_MARGIN)
    if scorer.has_skipped_monochrome:
        log.warning("Some people were seen only in monochrome footage, which search by description omits.")
    return {person: score for person, score in sorted(scores.items(), key=lambda item: -item[1]) if score}


def find_described_people(
    database: Database, description: str, criteria: Filter, site: Site, limit: int = DEFAULT_MATCH_LIMIT
) -> list[Match]:
    """Return the first `limit` people of `score_described_people` who have sightings within `criteria`."""
    scores = score_described_people(database, description, criteria, limit)
    people = map(PeopleBrowser(database, site, criteria).load_person, scores)
    visible_people = islice((person for person in people if person.sightings), limit)
    return [Match(**vars(person), score=scores[person.identity]) for person in visible_people]


class _PersonScorer:
    """Scores people against `terms`, from their tracklets within `recording_filter`. A score of 0 is no match."""

    def __init__(self, database: Database, terms: Sequence[str], recording_filter: RecordingFilter) -> None:
        self._database, self._terms, self._recording_filter = database, terms, recording_filter
        self._head = load_attribute_head()
        self.has_skipped_monochrome = False

    def score_shortlist(self, shortlist_size: int) -> dict[int, float]:
        """Return the scores, by person id, of the `shortlist_size` people whose stored appearance fits best.

        People whose appearance is stale cannot be ranked, so they are all included as well.
        """
        person_ids = None  # everyone
        if appearances.estimate_person_count(self._database, self._recording_filter) < _MAX_FILTERED_PEOPLE:
            person_ids = appearances.find_person_ids(self._database, self._recording_filter)
        stale_ids = list_stale_appearances(self._database)
        if person_ids is not None:
            stale_ids = sorted(set(stale_ids).intersection(person_ids))
        shortlist = islice(self._iterate_scores(self._rank_by_appearance(person_ids)), shortlist_size)
        return dict(chain(shortlist, self._iterate_scores(stale_ids)))

    def _rank_by_appearance(self, person_ids: list[int] | None) -> list[int]:
        """Return the ids of those people who have a current appearance, most probable first.

        An appearance covers all periods and lacks the camera offsets, so its probability is good only for ranking.
        """
        ids: list[int] = []
        probabilities = [np.empty(0)]
        for batch_ids, totals in appearances.iterate_appearances(self._database, person_ids):
            ids += batch_ids
            norms = np.sqrt(np.vecdot(totals, totals))
            probabilities.append(self._head.compute_probabilities(totals, self._terms, norms).prod(1))
        return np.array(ids)[np.argsort(-np.concatenate(probabilities))].tolist()

    def _iterate_scores(self, person_ids: list[int]) -> Iterator[tuple[int, float]]:
        """Yield (person id, score) for each of `person_ids` who has a colour tracklet within the filter."""
        for person in person_ids:
            tracklets = appearances.load_tracklet_embeddings(
                self._database, person, self._recording_filter, _MAX_TRACKLETS_PER_PERSON
            )
            if tracklets is None:
                continue
            embeddings, weights, is_monochrome = tracklets
            # In monochrome, every colour looks black, grey or white. The head detects it in older, unflagged tracklets.
            colour_weights = np.where(is_monochrome | self._head.is_monochrome(embeddings), 0, weights)
            if not colour_weights.any():
                self.has_skipped_monochrome = True
                continue
            mean_embedding = colour_weights @ embeddings / colour_weights.sum()
            yield person, float(self._head.compute_match_scores(mean_embedding, self._terms))
