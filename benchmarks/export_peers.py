"""Run BoxMOT or Ultralytics on one clip's stored detections, in that system's own environment, for `exports.py`.

    python benchmarks/export_peers.py TRACKER VIDEO OUTPUT_DIRECTORY EMBEDDER...

Each EMBEDDER is `none`, a directory from `mslg export --for`, or for BoxMOT `osnet`: its default OSNet x0.25 with
random weights, for timing only. This writes OUTPUT_DIRECTORY/INDEX.txt in MOTChallenge format for each, and prints JSON
with their CPU milliseconds a frame.
"""

import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import onnxruntime


class SingleThreadSession(onnxruntime.InferenceSession):
    """A session without worker threads, whose spin-waiting would count as CPU time."""

    def __init__(self, path, sess_options=None, **options):
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.intra_op_num_threads = 1
        super().__init__(path, sess_options, **options)


def open_boxmot(tracker_name, embedder, fps, scratch_directory):
    """Return a function from detections (n, 6) and a BGR frame to rows that start with a box and a track id."""
    import boxmot

    if embedder == "none":
        return getattr(boxmot, tracker_name)(use_embeddings=False).update
    weights = Path(embedder, "model.onnx")
    if embedder == "osnet":
        import torch
        from boxmot.reid.core.registry import ReIDModelRegistry

        weights = Path(scratch_directory, "osnet_x0_25_msmt17.pt")
        network = ReIDModelRegistry.build_model("osnet_x0_25", weights, num_classes=1041, pretrained=False)
        torch.save(network.state_dict(), weights)
    return getattr(boxmot, tracker_name)(reid_weights=weights).update


def open_ultralytics(tracker_name, embedder, fps, scratch_directory):
    """Return the same as `open_boxmot`. The tracker gets the arguments that `model.track` gives it."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=scratch_directory)  # no telemetry
    from ultralytics.engine.results import Boxes
    from ultralytics.trackers.track import TRACKER_MAP
    from ultralytics.utils import YAML, IterableSimpleNamespace
    from ultralytics.utils.checks import check_yaml

    config, session = IterableSimpleNamespace(**YAML.load(check_yaml(tracker_name))), None
    if embedder != "none":
        config.with_reid = True
        embed_boxes = runpy.run_path(Path(embedder, "mslg_reid.py"))["embed_boxes"]
        session = onnxruntime.InferenceSession(Path(embedder, "model.onnx"))
    tracker = TRACKER_MAP[config.tracker_type](args=config)

    def update_tracker(detections, frame):
        embeddings = embed_boxes(session, frame, detections[:, :4]) if session else None
        return tracker.update(Boxes(detections, frame.shape[:2]), frame, feats=embeddings, dt=1 / fps)

    return update_tracker


def generate_frames(capture, detections_path):
    """Yield each frame's number, BGR image and detections (n, 6): left, top, right, bottom, score, class."""
    rows = np.loadtxt(detections_path, np.float32, delimiter=",", usecols=range(7))
    top_left = rows[:, 2:4] - 1
    detections = np.column_stack([top_left, top_left + rows[:, 4:6], rows[:, 6], 0 * rows[:, 6]])
    frame_number = 0
    while (frame := capture.read()[1]) is not None:
        frame_number += 1
        yield frame_number, frame, detections[rows[:, 0] == frame_number]


onnxruntime.InferenceSession = SingleThreadSession
cv2.setNumThreads(1)
tracker_name, video, output_directory, *embedders = sys.argv[1:]
open_tracker = open_ultralytics if tracker_name.endswith(".yaml") else open_boxmot
capture = cv2.VideoCapture(video)
lines, durations_s = [[] for _ in embedders], [[] for _ in embedders]
with tempfile.TemporaryDirectory() as scratch:
    updates = [open_tracker(tracker_name, embedder, capture.get(cv2.CAP_PROP_FPS), scratch) for embedder in embedders]
    for frame_number, frame, detections in generate_frames(capture, Path(video).with_suffix(".det.txt")):
        for index, update in enumerate(updates):
            start_s = time.process_time()
            tracks = update(detections.copy(), frame)
            durations_s[index].append(time.process_time() - start_s)
            lines[index] += [
                f"{frame_number},{int(track_id)},{left + 1},{top + 1},{right - left},{bottom - top}\n"
                for left, top, right, bottom, track_id, *_ in tracks
            ]
for index, embedder_lines in enumerate(lines):
    Path(output_directory, f"{index}.txt").write_text("".join(embedder_lines))
print(json.dumps([1000 * np.mean(durations[1:]) for durations in durations_s]))  # the first frame loads the model
