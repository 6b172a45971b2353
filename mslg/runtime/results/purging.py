"""Deleting generated result files that may show an erased person."""

import logging
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from mslg.directories import make_printable
from mslg.filesystem import hash_file, make_absolute, restrict_to_owner
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.erasures import get_token
from mslg.runtime.gallery.identities import get_current_id
from mslg.runtime.gallery.recordings import list_recordings
from mslg.runtime.gallery.tracklets import has_crop
from mslg.runtime.results.manifest import Entry, Manifest
from mslg.runtime.results.provenance import is_edited_table, is_generated, read_thumbnail
from mslg.urls import is_reserved

log = logging.getLogger(__name__)
_BACKUP_DIRECTORY = re.compile(r"earlier-\d{8}-\d{6}(-\d{6})?")


def purge_results(directory: Path, manifest: Manifest, database: Database) -> None:
    """Delete the unedited results in `directory` and its backups that predate the gallery's last erasure."""
    backups = [path for path in directory.glob("earlier-*/") if _BACKUP_DIRECTORY.fullmatch(path.name)]
    backups = [path for path in backups if not path.is_symlink()]
    for backup in backups:
        restrict_to_owner(backup)
    if not database.path:
        return
    gallery, get_video_names = os.path.realpath(database.path), cache(lambda: _list_video_names(database))
    files = {
        name: directory / name for parent in (directory, *backups) for name in _list_manifest_keys(parent, directory)
    }
    # Record edits now: the evidence is the old report's modification time, and this run replaces that report.
    for name in files.keys() - manifest.entries.keys() if not manifest.was_interrupted else ():
        if is_edited_table(files[name], get_video_names):
            manifest.entries[name] = Entry(sha256="")
    if not (token := get_token(database)):
        return
    stale, edited = [], []
    for name, file in files.items():
        entry = manifest.entries.get(name)
        if entry and (entry.erasure_token == token or _is_other_gallery(entry.gallery, gallery)):
            continue
        if is_reserved(file):
            continue
        if entry and hash_file(file) == entry.sha256:
            stale.append(file)
        elif entry and not (entry.sha256 and manifest.was_interrupted and file.parent == directory):
            edited.append(file)
        elif is_generated(file, get_video_names):
            stale.append(file)
    for file in stale:
        file.unlink(missing_ok=True)
        manifest.entries.pop(file.relative_to(directory).as_posix(), None)
    for backup in {file.parent for file in stale} - {directory}:
        with suppress(OSError):  # not empty: it contains user files
            backup.rmdir()
    if stale:
        log.info(f"Deleted {len(stale):,} result file(s) in {directory} that predate an erasure.")
    if edited:
        names = ", ".join(make_printable(str(file)) for file in edited)
        log.warning(f"These results were edited, so they are kept, but they may show erased people: {names}")
    purge_thumbnails(directory / "thumbnails", database)


def purge_thumbnails(directory: Path, database: Database) -> None:
    """Delete the unedited search thumbnails in `directory` whose crops the gallery no longer has."""
    if not directory.is_dir() or not get_token(database):
        return
    for file in _list_files(directory):
        if not is_reserved(file) and (thumbnail := read_thumbnail(file)):
            identity, jpeg = thumbnail
            if not has_crop(database, get_current_id(database, identity), jpeg):
                file.unlink(missing_ok=True)


def _list_files(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:
        return [directory / entry.name for entry in entries if entry.is_file(follow_symlinks=False)]


def _list_manifest_keys(parent: Path, directory: Path) -> list[str]:
    """Return the files in `parent` as manifest keys, which are relative to `directory`."""
    prefix = "" if parent == directory else f"{parent.name}/"
    return [prefix + file.name for file in _list_files(parent)]


def _is_other_gallery(recorded: str | None, gallery: str) -> bool:
    """Whether `recorded` is a different, existing gallery. A missing one may have been renamed to `gallery`."""
    return recorded is not None and recorded != gallery and Path(recorded).exists()


def _list_video_names(database: Database) -> set[str]:
    """Return every name that `make_result_names` may have given to a recording."""
    names = set()
    for recording in list_recordings(database):
        names.add(recording.name)
        if recording.path:
            *directories, file_name = make_absolute(recording.path).parts[1:]
            for base in (recording.path.stem, recording.path.stem + Path(file_name).suffix.replace(".", "_")):
                names |= {"_".join([*directories[index:], base]) for index in range(len(directories) + 1)}
    return names
