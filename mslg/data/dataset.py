"""Loading, splitting and validation of re-identification data sets."""

import filecmp
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mslg.data.layouts import SPLITS, UNSPLIT, Sample, read_layout
from mslg.errors import MslgError

TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Dataset:
    """The samples of each split.

    `is_auto_split` is True if the source had no splits and mslg created them. `query_copies` are the gallery's files
    that are copies of a query. In `gallery` that query's sample replaces each, so that a query never matches its copy.
    """

    root: Path
    layout: str
    train: list[Sample]
    query: list[Sample]
    gallery: list[Sample]
    is_auto_split: bool = False
    query_copies: tuple[Path, ...] = ()

    def format_summary(self) -> str:
        lines = [f"{self.root} ({self.layout} layout)"]
        for split in SPLITS:
            samples = getattr(self, split)
            person_ids, cameras = {sample.person for sample in samples}, {sample.camera for sample in samples} - {""}
            lines.append(f"  {split}: {len(samples):,} images, {len(person_ids):,} people, {len(cameras)} cameras")
        if self.is_auto_split:
            lines.append(f"  No split was given: a seeded {TEST_FRACTION:.0%} of the people are kept for testing.")
        return "\n".join(lines + [f"  Problem: {problem}" for problem in self.find_problems()])

    def find_problems(self) -> list[str]:
        """Return a message for each property of the data that affects training or biases the scores."""
        problems = []
        all_samples = self.train + self.query + self.gallery
        if not has_cameras(all_samples):
            problems.append(
                "there are no cameras, or only one, so matches from the same camera count and inflate scores"
            )
        elif without_camera := [sample for sample in all_samples if not sample.camera]:
            problems.append(
                f"{len(without_camera)} images have no camera and count as one extra camera, "
                f"such as {without_camera[0].path}"
            )
        if single_image_ids := [
            person for person, count in Counter(sample.person for sample in self.train).items() if count == 1
        ]:
            problems.append(f"{len(single_image_ids)} people have one image in train, such as {single_image_ids[0]!r}")
        if overlapping_ids := {sample.person for sample in self.train} & {sample.person for sample in self.query}:
            problems.append(
                f"train and test overlap in {len(overlapping_ids)} people, such as {min(overlapping_ids)!r}, "
                "which inflates scores"
            )
        if self.query_copies:
            problems.append(
                f"{len(self.query_copies)} gallery images are copies of a query and do not count as its match, "
                f"such as {self.query_copies[0]}"
            )
        if unmatched := _find_unmatched_queries(self.query, self.gallery):
            problems.append(
                f"{len(unmatched)} queries have no match in the gallery and are skipped, such as {unmatched[0].path}"
            )
        return problems


def load_dataset(root: Path | str) -> Dataset:
    """Load a directory or a CSV file. Without predefined splits, TEST_FRACTION of the people form the test set."""
    root = Path(root)
    layout, splits = read_layout(root)
    if not any(splits.values()):
        raise MslgError(f"{root}: no labelled images found. Give each person a directory, or see docs/training.md.")
    if UNSPLIT not in splits:
        train, query, gallery = (splits.get(split, []) for split in SPLITS)
        originals = _find_query_copies(query, gallery)
        gallery = [originals.get(sample.path, sample) for sample in gallery]
        return Dataset(root, layout, train, query, gallery, query_copies=tuple(originals))
    samples = splits[UNSPLIT]
    test_ids = select_held_out(samples, TEST_FRACTION, seed=0, min_count=2)
    test = [sample for sample in samples if sample.person in test_ids]
    return Dataset(root, layout, [sample for sample in samples if sample.person not in test_ids], test, test, True)


def select_held_out(samples: list[Sample], fraction: float, seed: int, min_count: int = 0) -> set[str]:
    """Return the ids of a seeded `fraction` of the people who have a match in another view.

    At least `min_count` are selected, if that many exist. A selection of one person is returned empty, because a
    ranking needs a negative.
    """
    person_ids = sorted(
        {sample.person for sample in samples} - {sample.person for sample in _find_unmatched_queries(samples, samples)}
    )
    count = min(max(int(fraction * len(person_ids)), min_count), len(person_ids))
    return {
        person_ids[index]
        for index in np.random.default_rng(seed).permutation(len(person_ids))[: count if count > 1 else 0]
    }


def has_cameras(samples: list[Sample]) -> bool:
    """Return whether `samples` come from more than one camera."""
    return len({sample.camera for sample in samples}) > 1


def get_view_keys(query: list[Sample], gallery: list[Sample]) -> tuple[list[str], list[str]]:
    """Return the view key of each query and gallery sample. A match counts only between different views.

    The key is the camera or, if there is at most one camera, the image path.
    """
    by_camera = has_cameras(query + gallery)
    query_keys, gallery_keys = (
        [sample.camera if by_camera else str(sample.path) for sample in samples] for samples in (query, gallery)
    )
    return query_keys, gallery_keys


def _find_query_copies(query: list[Sample], gallery: list[Sample]) -> dict[Path, Sample]:
    """Return the query that each copied gallery file equals, byte for byte, among those of the same person."""
    queries_by_key, originals = defaultdict(list), {}
    for sample in query:
        with suppress(OSError):  # unreadable files are reported when they are decoded
            queries_by_key[sample.person, sample.path.stat().st_size].append(sample)
    for sample in gallery:
        with suppress(OSError):
            for original in queries_by_key[sample.person, sample.path.stat().st_size]:
                if original.path != sample.path and filecmp.cmp(original.path, sample.path, shallow=False):
                    originals[sample.path] = original
    return originals


def _find_unmatched_queries(query: list[Sample], gallery: list[Sample]) -> list[Sample]:
    """Return the queries that have no gallery sample of the same person in another view."""
    query_views, gallery_views = get_view_keys(query, gallery)
    views_by_person = defaultdict(set)
    for sample, view in zip(gallery, gallery_views, strict=True):
        views_by_person[sample.person].add(view)
    return [
        sample for sample, view in zip(query, query_views, strict=True) if not views_by_person[sample.person] - {view}
    ]
