"""Synthetic tracklets and frame features with ground-truth identities."""

import numpy as np

from mslg.detections import Detections
from mslg.rerank import l2_normalize
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.tracking.frame_features import FrameFeatures
from mslg.runtime.tracking.tracklet import Tracklet

CONFIG = IdentityConfig()
APPEARANCES = l2_normalize(np.random.default_rng(0).normal(size=(40, 256))).astype(np.float32)


def make_tracklet(start_s, end_s, true_id=0, left=0, speed=0, height=100, score=1, quality=1, **fields):
    """Return a tracklet with five samples per second and the embedding `APPEARANCES[true_id]`.

    The box starts at `left` and moves right at `speed` pixels per second. `fields` are passed to `Tracklet`.
    """
    times = np.arange(start_s, end_s + 0.01, 0.2)
    lefts = left + speed * (times - start_s)
    rows = [
        [round(5 * t) + 1, t, x, 0, x + 0.4 * height, height, score, 0, 0, quality]
        for t, x in zip(times, lefts, strict=True)
    ]
    return Tracklet(np.array(rows, float), APPEARANCES[true_id], quality * len(rows), **fields)


def make_frame_features(time_s, *people):
    """Return one frame's features. Each of `people` is (true id, left edge, 1 for high confidence or 0 for low)."""
    true_ids, lefts, is_high_confidence = np.array(people, int).reshape(-1, 3).T
    boxes, ones = np.array([[x, 0, x + 40, 100] for x in lefts], float).reshape(-1, 4), np.ones(len(true_ids))
    detections = Detections(
        boxes,
        ones,
        is_high_confidence == 1,
        embedding=APPEARANCES[true_ids],
        quality=ones,
        sharpness=ones,
        crop=np.zeros((len(boxes), 100, 40, 3), np.uint8),
    )
    return FrameFeatures(round(5 * time_s) + 1, time_s, np.zeros(2), detections)
