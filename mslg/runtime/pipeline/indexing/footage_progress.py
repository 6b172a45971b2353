"""The progress of several indexing jobs, in seconds of footage."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event, Lock, Thread

import numpy as np

from mslg.errors import MslgError
from mslg.progress import is_progress_visible, track_footage
from mslg.runtime.pipeline.indexing.indexer import IndexingJob
from mslg.runtime.video.reader import open_recording


class FootageProgress:
    """Sums the progress of `jobs`, and passes the completed and total seconds of footage to `update`.

    Footage that an earlier run indexed is not counted. A job whose duration has not been read yet counts as the mean.
    """

    def __init__(self, jobs: Sequence[IndexingJob], update: Callable[[float, float], None]) -> None:
        self._job_indices, self._update = {job: index for index, job in enumerate(jobs)}, update
        self._indexed_s = np.array([job.indexed_frame_times.max(initial=0) for job in jobs])
        self._durations_s = np.full(len(jobs), np.nan)
        self._fractions = np.zeros(len(jobs))
        self._lock = Lock()

    def read_durations(self, stop: Event) -> None:
        """Read each job's duration, until `stop` is set."""
        for job, index in self._job_indices.items():
            if stop.is_set():
                return
            try:
                self._durations_s[index] = open_recording(job.path, job.fps).duration_s or 0
            except MslgError:  # the job itself reports the error
                self._durations_s[index] = 0

    def set_fraction(self, job: IndexingJob, fraction: float) -> None:
        """Record that `job` has reached `fraction` of its video's duration."""
        with self._lock:
            self._fractions[self._job_indices[job]] = min(fraction, 1)
            if np.isnan(self._durations_s).all():
                return
            durations_s = np.nan_to_num(self._durations_s, nan=np.nanmean(self._durations_s))
            completed_s = (self._fractions * durations_s - self._indexed_s).clip(0).sum()
            self._update(float(completed_s), float((durations_s - self._indexed_s).clip(0).sum()))


@contextmanager
def track_jobs(label: str, jobs: Sequence[IndexingJob]) -> Iterator[FootageProgress]:
    """Show the progress of `jobs`. Their durations are read in the background, and only if the bar is visible."""
    stop = Event()
    with track_footage(label) as update:
        progress = FootageProgress(jobs, update)
        reader = Thread(target=progress.read_durations, args=(stop,))
        if is_progress_visible():
            reader.start()
        try:
            yield progress
        finally:
            stop.set()
