"""Write a teacher file for detector training, so that each teacher can label only the data sets that it is accurate on.

    python tools/label_scenes.py TEACHER TILES_PER_SIDE OUTPUT.npz DATASET...

TEACHER is any value that `--detector` accepts. TILES_PER_SIDE has the meaning of the `teacher_tiles` setting.
"""

import sys
from pathlib import Path

from mslg.data.scenes import load_scenes
from mslg.runtime.detection.detector import Detector
from mslg.training.detection.labels import run_teacher, store_detections

teacher_name, tiles_per_side, output_file, *dataset_paths = sys.argv[1:]
teacher = Detector(teacher_name)
scenes = [scene for dataset_path in dataset_paths for scene in load_scenes(Path(dataset_path))]
store_detections(
    Path(output_file), scenes, [run_teacher(teacher, scene.read(), int(tiles_per_side)) for scene in scenes]
)
