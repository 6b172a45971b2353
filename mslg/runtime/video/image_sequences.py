"""Reading a directory of numbered images as a recording."""

import math
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from mslg.directories import list_entries
from mslg.errors import MslgError
from mslg.filesystem import hash_file, hash_files
from mslg.images import is_image_name, read_image
from mslg.runtime.video.activity import ActivityThresholds
from mslg.runtime.video.frames import DEFAULT_FPS, NO_FRAMES, Frame, check_size, scale_frame
from mslg.runtime.video.signature import Signature
from mslg.tables import read_text
from mslg.urls import require_local_path
from mslg.viewport import FULL_VIEWPORT, Viewport

SEQUENCE_INFO = "seqinfo.ini"
_FRAME_RATE_LINE = re.compile(r"(?im)^\s*frameRate\s*[=:]([^#;\n]*)")


class ImageSequence:
    """A directory of numbered images, with the same interface as `VideoFile`.

    The frame rate is `fps` if given, else that of a MOTChallenge seqinfo.ini, else DEFAULT_FPS.
    """

    def __init__(self, path: Path, fps: float | None = None, viewport: Viewport = FULL_VIEWPORT) -> None:
        self.path, self._files, self._viewport = path, list_frame_files(path), viewport
        self.decode_errors: list[str] = []
        self.created = None
        specified_fps = fps or read_sequence_fps(path)
        self.fps, self.is_rate_assumed = specified_fps or DEFAULT_FPS, not specified_fps
        self.playback_ratio, self.lead_in_s = 1.0, 0.0
        self.duration_s: float | None = len(self._files) / self.fps
        first_image = next((image for image in map(self._read_frame_file, self._files) if image is not None), None)
        if first_image is None:
            raise MslgError(f"{path}: contains no video and no readable image. Check the path.")
        self.source_size = first_image.shape[0], first_image.shape[1]
        self.size = viewport.get_size(self.source_size)
        check_size(path, self.source_size[1], self.source_size[0])

    def compute_content_hash(self) -> str:
        return hash_files(map(require_local_path, self._files))

    def compute_signature(self, max_frames: int | None = None) -> Signature:
        """Hash the first `max_frames` images or, by default, all but the last."""
        # The last image may be partially written.
        files = self._files[:max_frames] if max_frames else self._files[:-1] or self._files
        return Signature.from_hashes(bytes.fromhex(hash_file(require_local_path(file))) for file in files)

    def read_frames(
        self,
        should_decode: Callable[[float], bool] | None = None,
        indexed_frame_times: np.ndarray = NO_FRAMES,
        activity_thresholds: ActivityThresholds | None = None,
    ) -> Generator[Frame, None, None]:
        """Yield the frames in order, starting at the last one in `indexed_frame_times`.

        Images are loaded lazily, so `should_decode` and `activity_thresholds` are unused. An unreadable image gives a
        black frame and is recorded in `decode_errors`.
        """
        for index in range(max(len(indexed_frame_times) - 1, 0), len(self._files)):
            yield Frame(
                index + 1,
                index / self.fps,
                partial(self._load_rgb, lru_cache(partial(self._read_frame_file, self._files[index]))),
            )

    def sample_frames(self, count: int) -> Generator[np.ndarray, None, None]:
        """Yield up to `count` evenly spaced RGB frames."""
        for file in self._files[:: math.ceil(len(self._files) / count)]:
            yield self._load_rgb(partial(self._read_frame_file, file))

    def _read_frame_file(self, file: Path) -> np.ndarray | None:
        try:
            return read_image(file)
        except MslgError:
            if (message := f"unreadable frame {file.name}") not in self.decode_errors:
                self.decode_errors.append(message)
            return None

    def _load_rgb(self, load_image: Callable[[], np.ndarray | None], size: tuple[int, int] | None = None) -> np.ndarray:
        size, image = size or self.size, load_image()
        if image is None:
            return np.zeros((*size, 3), np.uint8)
        return scale_frame(self._viewport.transform_image(image), size)


def list_frame_files(directory: Path) -> list[Path]:
    """List the images in `directory`, or in its MOTChallenge `img1` subdirectory, in natural order."""
    directory = directory / "img1" if (directory / "img1").is_dir() else directory
    files = [directory / entry.name for entry in list_entries(directory) if is_image_name(entry.name)]
    return sorted(files, key=lambda file: get_natural_sort_key(file.name))


def get_natural_sort_key(name: str) -> str:
    """Return a sort key that orders 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def read_sequence_fps(directory: Path) -> float | None:
    """Return the frame rate from a seqinfo.ini in `directory` or its parent, or None if there is none."""
    for info_file in (directory / SEQUENCE_INFO, directory.parent / SEQUENCE_INFO):
        if info_file.is_file() and (match := _FRAME_RATE_LINE.search(read_text(info_file))):
            with suppress(ValueError, ZeroDivisionError):
                if (fps := Fraction(match[1].strip().strip("\"'").replace(",", "."))) > 0:
                    return float(fps)
            raise MslgError(f"{info_file}: frameRate must be a positive number, such as 25: got {match[1].strip()!r}.")
    return None
