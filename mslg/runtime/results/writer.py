"""Writing a result directory."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from threading import Event

from mslg.errors import MslgError
from mslg.filesystem import (
    hash_file,
    make_private_directory,
    remove_stale_scratch_files,
    replace_atomically,
    restrict_to_owner,
)
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.erasures import get_token
from mslg.runtime.gallery.recordings import has_indexed_content
from mslg.runtime.results import report, tables
from mslg.runtime.results.annotate import AnnotationInterrupted, write_annotated_video
from mslg.runtime.results.contents import Contents
from mslg.runtime.results.manifest import Entry, Manifest
from mslg.runtime.results.purging import purge_results
from mslg.runtime.video.discovery import ANNOTATED_SUFFIX
from mslg.stopwatch import time_stage
from mslg.urls import require_local_path

log = logging.getLogger(__name__)

# Each takes the contents and the output directory, and yields the names and bytes of its files.
FORMATS: tuple[Callable[[Contents, Path], Iterator[tuple[str, bytes]]], ...] = (
    tables.generate_motchallenge_files,
    tables.generate_sightings_csv,
    tables.generate_people_csv,
    tables.generate_events_csv,
    report.generate_report,
)


class ResultDirectory:
    """Writes result files, first moving any that would be overwritten with new content to a dated subdirectory.

    Results that predate an erasure are deleted. Create the instance before reading from `database`.

    Args:
        path: The output directory, which is created if it is missing.
        database: The gallery that the results are read from.
        series: Identifies a command that runs repeatedly. The files of its previous run are overwritten without a
            backup, since backups would fill the disk.
    """

    def __init__(self, path: Path, database: Database, series: str | None = None) -> None:
        self.path = path
        self._series = series and hashlib.sha256(series.encode()).hexdigest()  # a command may contain a password
        self._gallery = os.path.realpath(database.path) if database.path else None
        self._erasure_token = get_token(database)
        self._backup_directory = path / f"earlier-{datetime.now():%Y%m%d-%H%M%S-%f}"
        self._written_hashes: dict[str, str] = {}  # this run's hashes, by name
        # Fail before indexing starts if the directory is not writable.
        make_private_directory(path)
        tempfile.TemporaryFile(dir=path).close()
        remove_stale_scratch_files(path)

    @time_stage("write")
    def write(self, contents: Contents) -> None:
        """Delete the results that predate an erasure, then write every format in `FORMATS`."""
        with self._open_manifest() as manifest:
            purge_results(self.path, manifest, contents.database)
            for generate_files in FORMATS:
                self._write_files(manifest, generate_files(contents, self.path))

    @time_stage("write")
    def write_annotated_videos(self, contents: Contents, stop: Event) -> list[str]:
        """Write annotated videos until `stop` is set, and link them in the report. Returns the failure messages."""
        failures = []
        with self._open_manifest() as manifest:
            for recording in contents.files:
                try:
                    if not has_indexed_content(contents.database, recording):
                        raise MslgError(f"{recording.label}: not annotated: the file was deleted or overwritten.")
                    with self._replace_file(manifest, recording.name + ANNOTATED_SUFFIX) as file:
                        write_annotated_video(contents.database, recording, contents.load_tracks(recording), file, stop)
                    contents.annotated_videos[recording.id] = self.path / (recording.name + ANNOTATED_SUFFIX)
                except MslgError as error:
                    failures.append(str(error))
                except AnnotationInterrupted:
                    break
            contents.notes = [*contents.notes, *failures]
            self._write_files(manifest, report.generate_report(contents, self.path))
        return failures

    @contextmanager
    def _open_manifest(self) -> Iterator[Manifest]:
        manifest = Manifest(self.path)
        needs_manifest = self._gallery or manifest.file.exists()  # erasure requires a gallery file
        if needs_manifest:
            manifest.save(is_writing=True)
        try:
            yield manifest
        finally:
            if needs_manifest:
                manifest.save(is_writing=False)

    def _write_files(self, manifest: Manifest, files: Iterator[tuple[str, bytes]]) -> None:
        for name, content in files:
            target = require_local_path(self.path.absolute() / name)
            if target.is_file() and target.read_bytes() == content:
                restrict_to_owner(target)
                self._record_file(manifest, name, hash_file(target))
                continue
            with self._replace_file(manifest, name) as file:
                file.write_bytes(content)

    @contextmanager
    def _replace_file(self, manifest: Manifest, name: str) -> Iterator[Path]:
        """Yield a scratch path that atomically replaces the file `name` on exit, after any backup."""
        target = require_local_path(self.path.absolute() / name)
        with replace_atomically(target, remove_stale=False, private=True) as scratch:
            yield scratch
            sha256, previous = hash_file(scratch), manifest.entries.get(name)
            replaceable_hashes = {sha256, self._written_hashes.get(name)}
            if previous and self._series and previous.series == self._series:
                replaceable_hashes.add(previous.sha256)
            if target.exists() and hash_file(target) not in replaceable_hashes:
                if not self._backup_directory.exists():
                    log.info(f"Earlier results are kept in {self._backup_directory}")
                    make_private_directory(self._backup_directory)
                target.rename(self._backup_directory / name)
                if previous:
                    manifest.entries[f"{self._backup_directory.name}/{name}"] = previous
        self._record_file(manifest, name, sha256)

    def _record_file(self, manifest: Manifest, name: str, sha256: str) -> None:
        self._written_hashes[name] = sha256
        manifest.entries[name] = Entry(sha256, self._series, self._gallery, self._erasure_token)
