"""Content signatures that identify a previously indexed recording."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple


class Signature(NamedTuple):
    """Hashes of a recording's encoded frames, independent of the container's metadata.

    A file that has grown keeps the same signature over its first `pictures` frames. The field names are SQL columns.
    """

    head: str  # the hash of the first frame
    pictures: int  # the number of frames hashed
    digest: str  # SHA-256 over the hashes of those frames

    @classmethod
    def from_hashes(cls, hashes: Iterable[bytes]) -> "Signature":
        head, frame_count, digest = b"", 0, hashlib.sha256()
        for frame_hash in hashes:
            head = head or frame_hash
            frame_count += 1
            digest.update(frame_hash)
        return cls(head.hex(), frame_count, digest.hexdigest())
