"""Give each person in ByteTrack's tracks one id. Stored boxes stand in for your detector's `sv.Detections`.

pip install supervision trackers && python examples/with_supervision.py
"""

import av
import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

import mslg

rows, identities = np.loadtxt(mslg.SAMPLE_VIDEO.with_suffix(".det.txt"), delimiter=","), {}
with mslg.Tracker() as tracker, av.open(mslg.SAMPLE_VIDEO) as video:
    byte_track = ByteTrackTracker(frame_rate=float(video.streams.video[0].average_rate))
    for number, frame in enumerate(video.decode(video=0), 1):
        boxes = rows[rows[:, 0] == number]
        detections = byte_track.update(sv.Detections(sv.xywh_to_xyxy(boxes[:, 2:6]), confidence=boxes[:, 6]))
        for person in tracker.update(frame.to_ndarray(format="rgb24"), frame.time, detections):
            if person.identity:
                identities[person.track] = person.identity
print(f"{len(set(identities.values()))} people in {len(identities)} tracks: {identities}")
