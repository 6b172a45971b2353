"""Detection of a truncated file from its container's structure, for formats whose video declares no duration.

FFmpeg treats the end of such a file as the end of its stream, and reports no error.
"""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_HEAD_BYTES, _TAIL_BYTES = 4096, 2048
_MIN_ZERO_TAIL_BYTES = 1024  # a power failure leaves zeros where the file system had not yet written the data
_TS_SYNC_BYTE, _TS_PACKET_BYTES = b"\x47", 188
_TS_LAYOUTS = ((188, 0), (192, 0), (204, 16))  # the stride, and the bytes after a packet: plain, M2TS and with parity
_TS_CHECKED_PACKET_COUNT = 5
_FLV_FILE_SIZE = re.compile(rb"\x00\x08filesize\x00(.{8})", re.DOTALL)  # an AMF key, and its float64
_FLV_TAG_HEADER_BYTES = 11
_EBML_MAX_HEADER_BYTES = 12
_EBML_SEGMENT_ID = 0x18538067
# The elements in which a file may end: Matroska's Segment, Cluster, Cues, Tags, SimpleBlock and BlockGroup.
_EBML_TRAILING_IDS = (_EBML_SEGMENT_ID, 0x1F43B675, 0x1C53BB6B, 0x1254C367, 0xA3, 0xA0)


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether the file ends inside one of its container's units, or in zeros where a unit should be.

    `format_name` is the name of FFmpeg's demuxer. The result is False for formats that are not checked.
    """
    with suppress(OSError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        tail = _read_at(file, max(size - _TAIL_BYTES, 0), _TAIL_BYTES)
        has_zero_tail = tail.endswith(bytes(_MIN_ZERO_TAIL_BYTES))
        match format_name:
            case "mpegts":
                return not _ends_with_ts_packet(tail)
            case "flv":
                return _is_flv_truncated(file, size)
            case "matroska,webm":
                return _is_matroska_truncated(file, size, has_zero_tail)
            case "h264" | "hevc":
                return has_zero_tail
    return False


def _read_at(file: BinaryIO, offset: int, byte_count: int) -> bytes:
    file.seek(offset)
    return file.read(byte_count)


def _ends_with_ts_packet(tail: bytes) -> bool:
    for stride, trailer_bytes in _TS_LAYOUTS:
        sync_bytes = tail[-_TS_PACKET_BYTES - trailer_bytes :: -stride][:_TS_CHECKED_PACKET_COUNT]
        if sync_bytes == _TS_SYNC_BYTE * len(sync_bytes):
            return True
    return False


def _is_flv_truncated(file: BinaryIO, size: int) -> bool:
    """Compare `size` with the declared size, and check that the final four bytes give the length of the last tag."""
    size_match = _FLV_FILE_SIZE.search(_read_at(file, 0, _HEAD_BYTES))
    if size_match and struct.unpack(">d", size_match[1])[0] > size:
        return True
    tag_bytes = int.from_bytes(_read_at(file, size - 4, 4))
    if not _FLV_TAG_HEADER_BYTES <= tag_bytes <= size - 4:
        return True
    payload_bytes = int.from_bytes(_read_at(file, size - 4 - tag_bytes, 4)[1:])
    return payload_bytes + _FLV_TAG_HEADER_BYTES != tag_bytes


def _is_matroska_truncated(file: BinaryIO, size: int, has_zero_tail: bool) -> bool:
    """Skip from one EBML element to the next, entering those whose size a recorder has left unknown."""
    offset = 0
    while offset < size:
        header = _read_at(file, offset, _EBML_MAX_HEADER_BYTES).ljust(_EBML_MAX_HEADER_BYTES, b"\x01")
        # The leading zero bits of an id or a size give its length in bytes.
        if (id_bytes := 9 - header[0].bit_length()) > 4 or not header[id_bytes]:
            return has_zero_tail  # or else damage, which decoding reports
        size_bytes = 9 - header[id_bytes].bit_length()
        unknown_size = (1 << 7 * size_bytes) - 1
        content_bytes = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown_size
        element_id = int.from_bytes(header[:id_bytes])
        offset += id_bytes + size_bytes + (0 if content_bytes == unknown_size else content_bytes)
        if offset > size:
            return element_id in _EBML_TRAILING_IDS
        if element_id == _EBML_SEGMENT_ID and content_bytes != unknown_size:
            return offset == size and has_zero_tail  # zeros after a complete segment are padding
    return has_zero_tail
