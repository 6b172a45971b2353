"""Ultralytics' YOLO11n in INT8 on OpenVINO, as a baseline. As a script, it detects people in every frame of a video.

python benchmarks/yolo.py YOLO11N_XML VIDEO [MAX_FRAMES]
"""

import math
import sys
import time
from functools import partial

import cv2
import numpy as np

sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then falls back to a stub that sends nothing
import openvino  # noqa: E402

INPUT_SIDE = 640


def load_model(model_xml, **settings):
    model = openvino.Core().read_model(model_xml)
    processor = openvino.preprocess.PrePostProcessor(model)
    processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    processor.input().preprocess().convert_element_type().scale(255.0)
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    return openvino.Core().compile_model(processor.build(), "CPU", settings)


def letterbox_image(rgb):
    scale = INPUT_SIDE / max(rgb.shape[:2])
    resized = cv2.resize(rgb, None, fx=scale, fy=scale)
    margins = 0, INPUT_SIDE - resized.shape[0], 0, INPUT_SIDE - resized.shape[1]
    return cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=(114,) * 3)[None], scale


def decode_detections(output, scale, min_score=0.25):
    """Return (n, 5) person detections after NMS: left, top, right and bottom in frame pixels, and score."""
    rows = output[0, :5, output[0, 4] >= min_score]
    rows[:, :2] -= rows[:, 2:4] / 2
    rows = rows[np.asarray(cv2.dnn.NMSBoxes(rows[:, :4].astype(float), rows[:, 4].copy(), 0, 0.55), int)]
    return np.column_stack([rows[:, :2] / scale, (rows[:, :2] + rows[:, 2:4]) / scale, rows[:, 4]])


def detect_people(compiled, rgb, min_score):
    pixels, scale = letterbox_image(rgb)
    return decode_detections(compiled(pixels)[0], scale, min_score)


def make_detector(model_xml):
    """Return a single-threaded function of `rgb` and `min_score` that returns detections."""
    return partial(detect_people, load_model(model_xml, INFERENCE_NUM_THREADS=1))


if __name__ == "__main__":
    # The fastest configuration for a file: one frame per core, overlapped with decoding.
    queue, detections = openvino.AsyncInferQueue(load_model(sys.argv[1], PERFORMANCE_HINT="THROUGHPUT")), []
    queue.set_callback(
        lambda request, scale: detections.append(decode_detections(request.get_output_tensor().data, scale))
    )
    video, start_s = cv2.VideoCapture(sys.argv[2]), time.perf_counter()
    max_frames = int(sys.argv[3]) if sys.argv[3:] else math.inf
    while video.get(cv2.CAP_PROP_POS_FRAMES) < max_frames and (frame := video.read()[1]) is not None:
        pixels, scale = letterbox_image(frame)
        queue.start_async({0: np.ascontiguousarray(pixels[..., ::-1])}, scale)
    queue.wait_all()
    print(sum(map(len, detections)), "boxes in", len(detections), "frames")
    frame_s = (time.perf_counter() - start_s) / len(detections)
    print(f"{frame_s * video.get(cv2.CAP_PROP_FRAME_COUNT):.1f} s for all frames at that rate, without start-up")
