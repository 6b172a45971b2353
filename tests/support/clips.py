"""The annotated clips in the directory that MSLG_CLIPS names."""

import os
from pathlib import Path

TERRACE = ["terrace-c0", "terrace-c1"]


def get_clip_paths(clips, suffix):
    return [Path(os.environ["MSLG_CLIPS"], clip + suffix) for clip in clips]
