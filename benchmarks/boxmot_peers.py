"""Run several BoxMOT trackers with their defaults on the videos' stored detections, in BoxMOT's own environment.

    python -m benchmarks boxmot_peers TRACKER[,TRACKER...] OUTPUT_DIRECTORY VIDEO...

Each box is embedded once, by mslg's bundled embedder. This writes OUTPUT_DIRECTORY/TRACKER/VIDEO.txt, for
`mslg evaluate --truth`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from boxmot import create_tracker
from boxmot.structures import Boxes, Detections
from boxmot.trackers.specs import TrackerSpec

from mslg import Embedder
from mslg.runtime.detection.stored_detections import StoredDetections
from mslg.runtime.video.reader import VideoFile

tracker_names, output_directory, *videos = sys.argv[1:]
embedder = Embedder()
for path in map(Path, videos):
    trackers = {name: create_tracker(TrackerSpec(name)) for name in tracker_names.split(",")}
    lines = {name: [] for name in trackers}
    video = VideoFile(path)
    stored_detections = StoredDetections(path.with_suffix(".det.txt"), video.size)
    for frame in video.read_frames():
        rgb = frame.rgb()
        bgr = np.ascontiguousarray(rgb[..., ::-1])
        stored = stored_detections.get_raw_detections(frame.number).filter_visible(rgb.shape)
        detections = Detections(
            Boxes(torch.tensor(stored.xyxy).float()),
            torch.tensor(stored.confidence).float(),
            torch.zeros(len(stored)).long(),
            str(frame.number),
            embeddings=torch.tensor(embedder.embed_boxes(rgb, stored.xyxy)),
        )
        for name, tracker in trackers.items():
            tracks = tracker.update(detections, bgr)
            lines[name] += [
                f"{frame.number},{track_id},{left + 1},{top + 1},{right - left},{bottom - top}\n"
                for track_id, (left, top, right, bottom) in zip(
                    tracks.track_ids.tolist(), tracks.geometry.values.tolist(), strict=True
                )
            ]
    for name, tracker_lines in lines.items():
        Path(output_directory, name).mkdir(parents=True, exist_ok=True)
        Path(output_directory, name, f"{path.stem}.txt").write_text("".join(tracker_lines))
