"""Give each person in Ultralytics' tracks one id, which lasts when they leave and return.

pip install ultralytics && python examples/with_ultralytics.py [WEIGHTS]
"""

import sys

import av
from ultralytics import YOLO

import mslg

model, identities = YOLO(sys.argv[1] if sys.argv[1:] else "yolo11n.pt", task="detect"), {}
with mslg.Tracker() as tracker, av.open(mslg.SAMPLE_VIDEO) as video:
    for frame in video.decode(video=0):
        [result] = model.track(frame.to_ndarray(format="bgr24"), persist=True, classes=[0], verbose=False)
        for person in tracker.update(frame.to_ndarray(format="rgb24"), frame.time, result):
            if person.identity:
                identities[person.track] = person.identity
print(f"{len(set(identities.values()))} people in {len(identities)} tracks: {identities}")
