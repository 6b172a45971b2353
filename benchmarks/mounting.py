"""Count the false alarms and the misses of the checks for rotated cameras and mosaics.

python -m benchmarks mounting VIDEO...
"""

import sys
import time
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from mslg.config import Site
from mslg.runtime.detection.detector import Detector
from mslg.runtime.pipeline.mounting import MountingCheck
from mslg.runtime.video.reader import open_recording
from mslg.runtime.video.seams import find_seams
from mslg.viewport import FULL_VIEWPORT, Viewport

detector, tiles = Detector(), []
for path in map(Path, sys.argv[1:]):
    start_s = time.process_time()
    frames = list(open_recording(path).sample_frames(8))
    print(f"{path.name}: {len(frames)} frames sampled in {time.process_time() - start_s:.2f} s of CPU")
    tiles.append(cv2.resize(frames[-1], (480, 360), interpolation=cv2.INTER_AREA))
    for rotation in (0, 90, 180, 270):
        check, start_s = MountingCheck("door", FULL_VIEWPORT, Site(), detector), time.process_time()
        for frame in frames:
            check.add_frame(Viewport(-rotation % 360).transform_image(frame))
        is_correct = [f"rotate = {rotation}`" in warning for warning in check.warnings] == [True] * bool(rotation)
        print(f"  needs rotate = {rotation}: {'correct' if is_correct else check.warnings or 'missed'}", end="")
        print(f", {time.process_time() - start_s:.2f} s of CPU", flush=True)
mosaics = [stack(pair) for pair in pairwise(tiles) for stack in (np.hstack, np.vstack)]
print(f"Mosaics found: {sum(any(find_seams(mosaic)) for mosaic in mosaics)} of {len(mosaics)}")
