"""Run a third-party tracker with its default settings and write MOTChallenge files, for `trackers.py`.

python benchmarks/peer_trackers.py PEER MODEL_XML OUTPUT_DIRECTORY VIDEO...
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then falls back to a stub that sends nothing


def run_bot_sort(model_xml, video, use_stored_detections):
    """Yield frame numbers, track ids and boxes from BoxMOT's BoT-SORT, with OMZ 0287 on every box of every frame."""
    import numpy as np
    import torch
    from boxmot import create_tracker
    from boxmot.structures import Boxes, Detections
    from boxmot.trackers.specs import TrackerSpec
    from omz import OmzEmbedder

    from mslg.images import crop_image
    from mslg.runtime.detection.detector import Detector
    from mslg.runtime.detection.stored_detections import StoredDetections
    from mslg.runtime.video.reader import VideoFile

    embedder, detector, video_file = OmzEmbedder(model_xml), Detector(), VideoFile(video)
    tracker = create_tracker(TrackerSpec("botsort"))
    stored_detections, frames = (
        StoredDetections(video.with_suffix(".det.txt"), video_file.size),
        video_file.read_frames(),
    )
    while batch := [(frame.number, frame.rgb()) for frame in islice(frames, 8)]:
        frame_numbers, images = zip(*batch, strict=True)
        batch_detections = (
            map(stored_detections.get_raw_detections, frame_numbers)
            if use_stored_detections
            else detector.detect(images)
        )
        for frame_number, image, boxes in zip(frame_numbers, images, batch_detections, strict=True):
            rows = torch.tensor(boxes.filter_visible(image.shape).to_rows())
            embeddings = torch.tensor(embedder.embed([crop_image(image, box[:4]) for box in rows.numpy()]))
            corners, scores = Boxes(rows[:, :4].contiguous()), rows[:, 4].contiguous()
            detections = Detections(
                corners, scores, torch.zeros(len(rows)).long(), str(frame_number), embeddings=embeddings
            )
            tracks = tracker.update(detections, np.ascontiguousarray(image[..., ::-1]))
            yield frame_number, tracks.track_ids.tolist(), tracks.geometry.values.tolist()


def run_ultralytics(model_xml, video, **settings):
    """Yield frame numbers, track ids and boxes from `model.track` for people, with YOLO11n in INT8 on OpenVINO."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=scratch)  # no telemetry
        from ultralytics import YOLO

        (model_directory := Path(scratch, "yolo11n_openvino_model")).mkdir()
        for suffix in (".xml", ".bin"):
            shutil.copy(Path(model_xml).with_suffix(suffix), model_directory)
        results = YOLO(model_directory, task="detect").track(
            str(video), classes=[0], stream=True, verbose=False, **settings
        )
        for frame_number, result in enumerate(results, 1):
            if result.boxes.is_track:
                yield frame_number, result.boxes.id.int().tolist(), result.boxes.xyxy.tolist()


PEERS = {
    "bot-sort-stored": partial(run_bot_sort, use_stored_detections=True),
    "bot-sort-detector": partial(run_bot_sort, use_stored_detections=False),
    "ultralytics": run_ultralytics,
    "ultralytics-botsort": partial(run_ultralytics, tracker="botsort.yaml"),
}

peer, model, output_directory, *videos = sys.argv[1:]
for camera_index, path in enumerate(map(Path, videos)):
    lines = [
        f"{frame_number},{track + 10_000 * camera_index},{left + 1},{top + 1},{right - left},{bottom - top}\n"
        for frame_number, tracks, boxes in PEERS[peer](model, path)
        for track, (left, top, right, bottom) in zip(tracks, boxes, strict=True)
    ]
    Path(output_directory, f"{path.stem}.txt").write_text("".join(lines))
