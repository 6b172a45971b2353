"""File hashing, and atomic writes that leave no partial file after a crash or a full disk."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from mslg.errors import MslgError

ASSETS = Path(__file__).with_name("assets")
_SCRATCH_PATTERN, _LOCK_NAME = re.compile(r"\.\d+\.partial\."), ".lock"


@contextmanager
def open_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden, owner-only directory under `parent`, and delete it when the block exits.

    If the process is killed, a later `remove_stale_scratch_files` deletes it.
    """
    parent.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=f".{os.getpid()}.partial.", dir=parent))
    try:
        # The OS releases the lock when the process dies. A PID check is unreliable across containers.
        with FileLock(directory / _LOCK_NAME):
            (directory / "content").mkdir()
            yield directory / "content"
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_scratch_files(parent: Path) -> None:
    """Delete the scratch files that killed processes left in `parent`, since they may contain images of people."""
    for name in filter(_SCRATCH_PATTERN.match, os.listdir(parent) if os.access(parent, os.R_OK | os.W_OK) else []):  # noqa: PTH208
        stale_path = parent / name
        with suppress(OSError):  # locked by a running process, or owned by another user
            if stale_path.is_file():
                stale_path.unlink()
            # The writer creates content only after acquiring the lock, so a directory without content may be in use.
            elif not stale_path.is_symlink() and any(entry.name != _LOCK_NAME for entry in stale_path.iterdir()):
                with FileLock(stale_path / _LOCK_NAME, blocking=False):
                    shutil.rmtree(stale_path, ignore_errors=True)


@contextmanager
def replace_atomically(path: Path, remove_stale: bool = True, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds.

    Args:
        path: The destination. The block may create a file or a directory at the scratch path.
        tidy: Whether to call `remove_stale_scratch_files` on the parent first. To write many files to one directory,
            call it once and pass False.
        private: Whether the result, and any parent directories that are created, are accessible only to their owner.
    """
    # Replacing the working directory would leave the user's shell in a deleted directory.
    if path.is_dir() and path.samefile(os.curdir):
        raise MslgError(f"{path} is the current directory, which cannot be replaced. Give a new subdirectory instead.")
    if remove_stale:
        remove_stale_scratch_files(path.parent)
    if private:
        make_private_directory(path.parent)
    with open_scratch_directory(path.parent) as directory:
        scratch_path = directory / path.name
        yield scratch_path
        if scratch_path.is_file():
            with scratch_path.open("r+b") as file:
                os.fsync(file.fileno())
        if private:  # until the rename, the scratch directory's mode 0700 protects it
            for entry in (scratch_path, *(scratch_path.rglob("*") if scratch_path.is_dir() else ())):
                restrict_to_owner(entry)
        scratch_path.replace(path)


def write_atomically(path: Path, content: bytes, remove_stale: bool = True, *, private: bool = False) -> None:
    with replace_atomically(path, remove_stale, private=private) as scratch_path:
        scratch_path.write_bytes(content)


def make_private_directory(directory: Path) -> None:
    """Create `directory` and its missing parents with mode 0700. Existing directories keep their modes."""
    if not directory.parent.exists() and directory.parent != directory:
        make_private_directory(directory.parent)
    directory.mkdir(mode=0o700, exist_ok=True)


def restrict_to_owner(path: Path) -> None:
    """Clear the group and other permission bits, unless the file system or the file's owner forbids it."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


def require_empty(directory: Path, remedy: str = "Choose another directory.") -> None:
    """Raise an MslgError that ends with `remedy`, unless `directory` is missing or empty.

    Stale scratch files are deleted first.
    """
    if directory.is_dir():
        remove_stale_scratch_files(directory)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise MslgError(f"{directory} already exists and is not empty. {remedy}")


def make_absolute(path: Path) -> Path:
    """Return `path` as an absolute path with `..` collapsed, without resolving symbolic links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    """Return one SHA-256 hex digest of the contents of `paths`, which depends on their order."""
    return hashlib.sha256("".join(map(hash_file, paths)).encode()).hexdigest()


def get_cache_directory() -> Path:
    """Return the directory for regenerable files: MSLG_CACHE, or `mslg` in the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mslg"
    return Path(os.environ.get("MSLG_CACHE") or default)


def write_to_cache(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise MslgError(
            f"{get_cache_directory()}: {error.strerror}. Set MSLG_CACHE to a writable directory."
        ) from error
