"""IDF1 on the annotated clips, compared with the figures in docs/benchmarks.md. Update both together."""

import heapq

import pytest

import mslg
from mslg.evaluation.tracks import score_tracks
from mslg.runtime.detection.stored_detections import StoredDetections
from mslg.runtime.video.reader import VideoFile
from tests.support.clips import TERRACE, get_clip_paths

pytestmark = pytest.mark.clips

TOLERANCE = 1.0
SCENES = {"terrace": TERRACE, "mot16-09": ["mot16-09"], "tud-stadtmitte": ["tud-stadtmitte"], "pets09": ["pets09"]}
REFERENCE_IDF1 = {
    "terrace": {"video": 93.8, "stored": 93.3, "live": 83.2},
    "mot16-09": {"video": 83.5, "stored": 86.7, "live": 73.6},
    "tud-stadtmitte": {"video": 95.2, "stored": 96.3, "live": 78.4},
    "pets09": {"video": 58.2, "stored": 61.8, "live": 56.0},
}


def generate_frames(clip):
    video = VideoFile(*get_clip_paths([clip], ".mp4"))
    detections = StoredDetections(*get_clip_paths([clip], ".det.txt"), video.size)
    for frame in video.read_frames():
        yield frame.time_s, clip, frame.number, frame.rgb(), detections.get_raw_detections(frame.number).to_rows()


def write_live_results(clips, output_directory):
    """Write MOTChallenge files of the ids that `Tracker.update` returns, without later corrections."""
    lines = {clip: [] for clip in clips}
    with mslg.Tracker() as tracker:
        for time_s, clip, frame_number, image, boxes in heapq.merge(*map(generate_frames, clips)):
            for person in tracker.update(image, time_s, boxes, clip):
                left, top, right, bottom = person.box
                if person.identity:
                    box = f"{left + 1},{top + 1},{right - left},{bottom - top}"
                    lines[clip].append(f"{frame_number},{person.identity},{box}\n")
    for clip in clips:
        (output_directory / f"{clip}.txt").write_text("".join(lines[clip]))


@pytest.mark.parametrize("mode", ["video", "stored", "live"])
@pytest.mark.parametrize("scene", SCENES)
def test_idf1_matches_reference(scene, mode, tmp_path):
    clips = SCENES[scene]
    if mode == "live":
        write_live_results(clips, tmp_path)
    else:
        detections = get_clip_paths(clips, ".det.txt") if mode == "stored" else []
        mslg.reid(get_clip_paths(clips, ".mp4"), tmp_path, detections=detections)
    idf1 = score_tracks(tmp_path, get_clip_paths(clips, ".gt.txt"))["IDF1"]
    assert idf1 == pytest.approx(REFERENCE_IDF1[scene][mode], abs=TOLERANCE)
