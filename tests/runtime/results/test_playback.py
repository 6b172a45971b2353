"""Tests of what the player is given: transcoded clips, and files through their viewports."""

import io
from contextlib import closing

import av
import numpy as np
import pytest

import mslg
from harness.video import write_video
from mslg.config import Site
from mslg.images import decode_image, resize_image
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.recordings import load_recordings
from mslg.runtime.pipeline.models import ModelOptions
from mslg.runtime.results.playback import is_browser_playable
from mslg.runtime.results.transcoding import transcode_span, transcode_subject_span
from tests.support.footage import make_walk, render_scene

WALKS = [make_walk(0, 0, 4, 10, 100), make_walk(1, 0, 4, 420, 330)]


def decode_clip(clip):
    with av.open(io.BytesIO(clip)) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        return {round(frame.time, 2): frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)}


def measure_error(image, expected, row):
    _, left, top, width, height = row
    return np.abs(image.astype(int) - expected)[top : top + height, left : left + width].mean()


@pytest.mark.slow
def test_h265_span_is_transcoded_at_its_times_and_blurred_on_request(tmp_path, model_cache):
    detector = model_cache.get_models(ModelOptions()).detector
    scenes = [render_scene(WALKS, index / 10) for index in range(40)]
    video = write_video(tmp_path / "a.ts", (frame for frame, _ in scenes), codec="libx265", options={"g": "8"})
    (tmp_path / "a.det").write_text(
        "".join(
            f"{number},-1,{left + 1},{top + 1},{width},{height},1\n"
            for number, (_, rows) in enumerate(scenes, 1)
            for _, left, top, width, height in rows
        )
    )
    [left_person, _] = mslg.reid(video, detections=[tmp_path / "a.det"], gallery=tmp_path / "g.db").people
    files_before = set(tmp_path.iterdir())
    with closing(Database(tmp_path / "g.db")) as database:
        recording = load_recordings(database, [1])[1]
        frames = decode_clip(transcode_span(database, recording, 2.95, 3.45))
        blurred_frames = decode_clip(
            transcode_subject_span(database, recording, 2.95, 3.45, left_person.identity, detector)
        )
        assert transcode_subject_span(database, recording, 2, 3, 99, detector) == b""
    assert (list(frames), set(tmp_path.iterdir())) == ([0, 0.05, 0.15, 0.25, 0.35, 0.45, 0.5], files_before)
    image_errors = [np.abs(frames[0.25].astype(int) - frame).mean() for frame, _ in scenes]
    assert np.argmin(image_errors) == 32
    expected, rows = scenes[32]
    subject_error, other_error = (measure_error(blurred_frames[0.25], expected, row) for row in rows)
    assert other_error > 2 * max(subject_error, measure_error(frames[0.25], expected, rows[1]))


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("a.mp4", {}, True),
        ("a.ts", {}, False),
        ("a.mp4", {"codec": "libx265"}, False),
        ("a.mp4", {"pixels": "yuv444p"}, False),
    ],
)
def test_only_plain_h264_mp4_is_played_from_its_file(tmp_path, name, settings, expected):
    video = write_video(tmp_path / name, np.zeros((3, 64, 64, 3), np.uint8), **settings)
    assert is_browser_playable(video) == expected


def test_report_shows_the_viewport_of_a_rotated_and_cropped_file(page, tmp_path):
    upright_frame, rows = render_scene(WALKS[:1], 0)
    mosaic = np.hstack([np.zeros((480, 240, 3), np.uint8), np.rot90(upright_frame)])
    video = write_video(tmp_path / "door.mp4", [mosaic] * 20)
    _, left, top, width, height = rows[0]
    site = Site(cameras={"door": {"rotate": 90, "crop": [0.5, 0, 1, 1]}})
    (tmp_path / "a.det").write_text(
        "".join(f"{number},-1,{left + 1},{top + 1},{width},{height},1\n" for number in range(1, 21))
    )
    mslg.reid(video, tmp_path / "out", detections=[tmp_path / "a.det"], site=site)
    page.goto((tmp_path / "out/report.html").as_uri())
    page.click("article .sighting")
    page.wait_for_selector(".outline.subject")
    page.wait_for_function("() => document.querySelector('video').paused && !document.querySelector('video').seeking")
    shown = resize_image(decode_image(page.locator(".player-screen").screenshot()), upright_frame.shape[:2])
    assert np.abs(shown.astype(int) - upright_frame).mean() < 8
