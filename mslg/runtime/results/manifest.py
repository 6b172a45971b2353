"""The manifest of a result directory: which files mslg wrote, and from which state of which gallery."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mslg.filesystem import write_atomically

_FILE_NAME = ".mslg-written.json"


class Entry(NamedTuple):
    """The content hash and provenance of one result file."""

    sha256: str  # empty for an earlier release's file that is known to have been edited
    series: str | None = None  # the hash of a repeated command, if one wrote it
    gallery: str | None = None  # real path of the gallery file
    erasure_token: str | None = None  # the gallery's token before the file's content was read from it


class Manifest:
    """The record of the files that mslg wrote to a directory. A missing or invalid manifest loads as empty.

    `entries` is keyed by POSIX paths relative to the directory. If `was_interrupted`, the last run may have replaced
    files without recording their hashes.
    """

    def __init__(self, directory: Path) -> None:
        self.file = directory / _FILE_NAME
        self.entries: dict[str, Entry] = {}
        self.was_interrupted = False
        with suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
            content = json.loads(self.file.read_bytes())
            if "files" in content:
                self.entries = {name: Entry(*fields) for name, fields in content["files"].items()}
                self.was_interrupted = content["writing"]
            else:  # earlier releases stored {series: {name: sha256}}
                for series, hashes in content.items():
                    self.entries |= {name: Entry(sha256, series) for name, sha256 in hashes.items()}

    def save(self, is_writing: bool) -> None:
        """Write the manifest atomically. If `is_writing`, it loads as interrupted until it is saved again."""
        content = json.dumps({"writing": is_writing, "files": self.entries})
        write_atomically(self.file, content.encode(), remove_stale=False, private=True)
