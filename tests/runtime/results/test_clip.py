import numpy as np
import pytest

import mslg
from mslg.runtime.video.reader import VideoFile
from tests.support import programs
from tests.support.footage import make_walk, render_scene, track_walks, write_scene_video


def read_frames(path):
    return [frame.rgb() for frame in VideoFile(path).read_frames()]


def measure_detail(image, left, top):
    """Return the mean vertical gradient inside a person-sized box whose corner is at `left`, `top`."""
    return np.abs(np.diff(image[top + 8 : top + 102, left + 6 : left + 38].astype(int), axis=0)).mean()


@pytest.mark.slow
def test_subject_is_sharp_and_undetected_bystander_is_blurred(tmp_path):
    walks = [make_walk(0, 1, 3, 50, 50), make_walk(1, 0, 9, 400, 400), make_walk(0, 7, 8, 200, 200)]
    video, detections = write_scene_video(tmp_path / "door_2027-01-04_09-00-00.mp4", walks, 9)
    detections.write_text("\n".join(line for line in detections.read_text().split() if line.split(",")[1] == "0"))
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    programs.run_mslg("clip", 1, "--gallery", "g.db", cwd=tmp_path)
    clip, original = read_frames(tmp_path / "person-1.mp4"), render_scene(walks, 2)[0]
    assert len(clip) == pytest.approx(33, abs=2)
    for frame, left in ((clip[0], 50), (clip[-1], 200)):
        assert measure_detail(frame, left, 60) > 0.7 * measure_detail(original, 50, 60)
    assert max(measure_detail(frame, 400, 60) for frame in clip) < 0.35 * measure_detail(original, 400, 60)
    assert (clip[0][:6, :100] > 200).mean() > 0.6  # the caption's background

    with mslg.Gallery(tmp_path / "g.db") as gallery:
        assert gallery.clip(1, tmp_path / "all.mp4", blur=False, since="2027-01-04T09:00:05") == pytest.approx(
            1.1, abs=0.15
        )
        with pytest.raises(mslg.MslgError, match="already exists"):
            gallery.clip(1, video)
    assert measure_detail(read_frames(tmp_path / "all.mp4")[0], 400, 60) > 0.7 * measure_detail(original, 400, 60)


def test_occluder_in_tracklet_gap_is_blurred(tmp_path):
    walks = [make_walk(0, 0, 1.95, 50, 50), make_walk(2, 2, 3.45, 50, 50), make_walk(0, 3.5, 5, 50, 50)]
    video, detections = write_scene_video(tmp_path / "door.mp4", walks, 5)
    detections.write_text("\n".join(line for line in detections.read_text().split() if line.split(",")[1] == "0"))
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    mslg.Gallery(tmp_path / "g.db").clip(1, tmp_path / "clip.mp4")
    assert measure_detail(read_frames(tmp_path / "clip.mp4")[27], 50, 60) < 0.35 * measure_detail(
        render_scene(walks, 3)[0], 50, 60
    )


def test_live_sighting_uses_stored_crops(tmp_path, caplog):
    with mslg.Tracker(tmp_path / "g.db") as tracker:
        track_walks(tracker, [make_walk(0, 0, 3, 10, 200)], np.arange(0, 3, 0.2))
    assert mslg.Gallery(tmp_path / "g.db").clip(1, tmp_path / "clip.mp4") in (2, 3)
    assert "there is no video" in caplog.text


def test_overwritten_video_falls_back_to_stored_crops(tmp_path):
    video, detections = write_scene_video(tmp_path / "a.mp4", [make_walk(0, 0, 6, 50, 50)], 6)
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    write_scene_video(video, [make_walk(1, 0, 6, 50, 50)], 6)
    assert mslg.Gallery(tmp_path / "g.db").clip(1, tmp_path / "clip.mp4") <= 3  # at most 3 stored crops, 1 s each
