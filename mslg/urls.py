"""URL detection and redaction, and validation of local paths.

Any part of a URL may contain a password, so only its host and port are ever shown or stored.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from mslg.errors import MslgError

# Path collapses the scheme's two slashes into one, and users may omit the scheme.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/|[^/]*:[^/]*@")
_SQLITE_SUFFIXES = ("", "-journal", "-wal", "-shm")
_reserved_databases: list[str] = []  # real paths, once for each active `reserve_database`
URL_ESCAPING_ADVICE = (
    "Check the address and the password, in which #, / and ? must be percent-encoded as %23, %2F and %3F."
)


def is_url(source: Path | str) -> bool:
    """Return whether `source` has the form of a URL and is not an existing path."""
    return bool(_URL.match(str(source))) and not os.path.exists(source)  # noqa: PTH110 (Path.exists can raise)


def require_local_path(source: Path | str) -> Path:
    """Return a user-supplied `source` as a Path. Raises MslgError for a URL or a reserved database file."""
    reject_url(source)
    if is_reserved(source):
        raise MslgError(f"{source}: this is one of the gallery's database files. Give another path.")
    return Path(source)


def reject_url(source: Path | str) -> None:
    if is_url(source):
        raise MslgError(f"{redact_url(source)}: this is a URL, where a file is needed. Save it to a file first.")


@contextmanager
def reserve_database(path: Path | None) -> Iterator[None]:
    """Within the block, `is_reserved` is true for the SQLite database at `path` and for its auxiliary files.

    Closing any descriptor of a file releases all of the process's POSIX locks on it, SQLite's included.
    """
    real_paths = [os.path.realpath(path)] if path else []
    _reserved_databases.extend(real_paths)
    try:
        yield
    finally:
        for real_path in real_paths:
            _reserved_databases.remove(real_path)


def is_reserved(path: Path | str) -> bool:
    """Return whether `path` is a reserved database's file, or a symbolic or hard link to one, without opening it."""
    reserved = {database + suffix for database in _reserved_databases.copy() for suffix in _SQLITE_SUFFIXES}
    if not reserved:
        return False
    with suppress(OSError, ValueError):
        if os.path.realpath(path) in reserved:
            return True
        status = os.stat(path)  # noqa: PTH116
        for file in reserved:
            with suppress(OSError):  # a journal exists only during a transaction
                if os.path.samestat(status, os.stat(file)):  # noqa: PTH116
                    return True
    return False


def redact_url(url: Path | str) -> str:
    """Return the host and port of `url` for use in messages, or "The URL" if they cannot be extracted safely.

    Unlike `make_stream_name`, this is safe for a URL to which no connection has succeeded.
    """
    with suppress(ValueError):
        parts = urlsplit(re.sub(r"^([^/]*):/+", r"\1://", str(url)))
        # After an unescaped /, ? or # in a password, the parsed host is part of that password.
        if parts.hostname and "@" not in parts.path + parts.query + parts.fragment:
            return _format_host_and_port(parts.geturl())
    return "The URL"


def make_stream_name(url: str) -> str:
    """Return the host and port of `url`, and a hash that distinguishes that host's streams.

    Call it only after a connection has succeeded, which shows that the parsed host is not part of a password.
    """
    parts = urlsplit(url)
    # The hash is slow and truncated, so that it cannot be used to brute-force a password in the path or query.
    tag = hashlib.pbkdf2_hmac("sha256", f"{parts.path}?{parts.query}".encode(errors="replace"), b"mslg", 200_000, 3)
    return f"{_format_host_and_port(url) or 'stream'}-{tag.hex()}"


def _format_host_and_port(url: str) -> str:
    parts = urlsplit(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname or ""
    return f"{host}:{parts.port}" if parts.port else host
