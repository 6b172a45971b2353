"""Extract the sample clip from OpenCV's vtest.avi (Debian's opencv-doc has it), and store DETR's detections for it.

python tools/make_sample.py vtest.avi
"""

import sys
from itertools import islice

import av

from mslg.runtime.detection.detector import Detector
from mslg.runtime.pipeline.sample import SAMPLE_DETECTIONS, SAMPLE_VIDEO
from mslg.runtime.video.reader import VideoFile

with av.open(sys.argv[1]) as source, av.open(SAMPLE_VIDEO, "w", options={"movflags": "faststart"}) as sample:
    stream = sample.add_stream("libx264", rate=10, options={"crf": "27", "preset": "veryslow"})
    stream.codec_context.width, stream.codec_context.height = 768, 576
    for frame_index, frame in enumerate(islice(source.decode(video=0), 120, 240)):
        frame.pts, frame.pict_type = frame_index, av.video.frame.PictureType.NONE
        sample.mux(stream.encode(frame))
    sample.mux(stream.encode())

detector = Detector(
    "facebook/detr-resnet-50",
)
SAMPLE_DETECTIONS.write_text(
    "".join(
        f"{frame.number},-1,{left + 1:.1f},{top + 1:.1f},{right - left:.1f},{bottom - top:.1f},{score:.3f}\n"
        for frame in VideoFile(SAMPLE_VIDEO).read_frames()
        for left, top, right, bottom, score in detector.detect([frame.rgb()])[0].to_rows()
    )
)
