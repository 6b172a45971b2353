"""Directory listing that excludes hidden files and those created by operating systems and NAS devices."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# ruff: noqa: PTH122
# An archive has tens of thousands of files, and os.path on strings is several times faster than pathlib.

_SYSTEM_FILE_NAMES = frozenset(
    name.casefold()
    for names in (
        (
            "$RECYCLE.BIN",
            "RECYCLER",
            "System Volume Information",
            "FOUND.000",
            "Thumbs.db",
            "ehthumbs.db",
            "desktop.ini",
        ),
        ("__MACOSX", "Icon\r", "Network Trash Folder", "Temporary Items", "TheVolumeSettingsFolder"),
        ("lost+found", "LOST.DIR", "__pycache__"),
        ("@eaDir", "@tmp", "@sharebin", "@SSRECMETA", "#recycle", "#snapshot"),  # Synology
        ("@Recycle", "@Recently-Snapshot", "@Transcode", "@__thumb", "~snapshot"),  # QNAP and NetApp
    )
    for name in names
)
_MAX_NAMES_PER_SUFFIX = 3


class SkippedFile(NamedTuple):
    path: Path
    reason: str


class DirectoryListing(NamedTuple):
    files: list[Path]
    skipped: list[SkippedFile]


def is_system_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _SYSTEM_FILE_NAMES


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """List the entries of `directory` by name, excluding hidden and system files."""
    return sorted(
        (entry for entry in os.scandir(directory) if not is_system_file(entry.name)), key=lambda entry: entry.name
    )


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in list_entries(directory) if entry.is_dir()]


def list_files(root: Path) -> DirectoryListing:
    """List the files under `root` recursively, sorted and without duplicates.

    Symbolic links are followed last, so that a file is listed under its real path where possible.
    """
    listing = DirectoryListing([], [])
    real_root = root.resolve()
    visited: set[str] = set()  # real paths
    links: deque[Path] = deque()

    def walk_directory(directory: Path, real_path: str) -> None:
        visited.add(real_path)
        for entry in list_entries(directory):
            if entry.is_symlink():
                links.append(directory / entry.name)
            else:
                visit_path(directory / entry.name, real_path + os.sep + entry.name, entry.is_dir(), entry.is_file())

    def visit_path(path: Path, real_path: str, is_directory: bool, is_file: bool) -> None:
        if real_path in visited:
            return
        if is_file:
            visited.add(real_path)
            listing.files.append(path)
        elif not is_directory:
            listing.skipped.append(SkippedFile(path, "a broken link, or no ordinary file"))
        elif real_root.is_relative_to(real_path):
            listing.skipped.append(SkippedFile(path, "a link back to a folder above"))
        elif not os.access(path, os.R_OK | os.X_OK):
            listing.skipped.append(SkippedFile(path, "a folder that may not be read"))
        else:
            walk_directory(path, real_path)

    walk_directory(root, str(real_root))
    if links:
        while links:
            link = links.popleft()
            visit_path(link, os.path.realpath(link), os.path.isdir(link), os.path.isfile(link))  # noqa: PTH112, PTH113
        listing.files.sort(key=lambda file: file.parts)
    return listing


def describe_skipped(skipped: Iterable[SkippedFile]) -> list[str]:
    """Return one line per skip reason.

    Each line names a few files per suffix and counts the rest, so that a frequent suffix does not hide the others.
    """
    paths_by_reason: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, reason in skipped:
        paths_by_reason[reason][os.path.splitext(path)[1].lower()].append(path)
    lines = []
    for reason, paths_by_suffix in paths_by_reason.items():
        names = []
        for suffix, paths in paths_by_suffix.items():
            names += [make_printable(str(path)) for path in paths[:_MAX_NAMES_PER_SUFFIX]]
            if len(paths) > _MAX_NAMES_PER_SUFFIX:
                names.append(
                    f"{len(paths) - _MAX_NAMES_PER_SUFFIX:,} more {make_printable(suffix) or 'without an ending'}"
                )
        lines.append(f"Skipped as {reason}: {', '.join(names)}.")
    return lines


def make_printable(name: str) -> str:
    """Replace the undecodable bytes in a file name, which could be neither stored nor printed, with U+FFFD."""
    return name.encode(errors="surrogateescape").decode(errors="replace")
