"""Warnings for rotated cameras and mosaics."""

import os
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

import mslg
from harness.servers import wait_until
from harness.video import write_video
from mslg.config import Site
from mslg.runtime.detection.detector import Detector
from mslg.runtime.pipeline import mounting
from mslg.runtime.pipeline.mounting import MountingCheck, monitor_streams
from mslg.runtime.video.frame_samples import select_active_ranges
from mslg.runtime.video.reader import open_recording
from mslg.runtime.video.seams import find_seams
from mslg.viewport import FULL_VIEWPORT, Viewport
from tests.support.footage import load_sample_frame, make_walk, render_scene


@pytest.fixture(scope="module")
def detector():
    return Detector()


def make_tiles():
    """Return four different views of 240x180 pixels."""
    frame = load_sample_frame()
    return [frame[top : top + 180, left : left + 240] for top, left in ((0, 0), (150, 480), (380, 100), (20, 300))]


def check_frames(frames, detector, viewport=FULL_VIEWPORT, **keys):
    check = MountingCheck("front door", viewport, Site(cameras={"front door": keys}), detector)
    for frame in frames:
        check.add_frame(frame)
    return check.warnings


def test_seams_are_found_at_their_positions():
    first, second, third, fourth = make_tiles()
    grid = np.vstack([np.hstack([first, second]), np.hstack([third, fourth])])
    assert find_seams(np.hstack([first, second])) == ([0.5], [])
    assert find_seams(np.vstack([first, second, third])) == ([], [1 / 3, 2 / 3])
    assert find_seams(cv2.resize(grid, (640, 480))) == ([0.5], [0.5])
    grid[179:181], grid[:, 239:241] = 255, 255
    assert find_seams(grid) == ([0.5], [0.5])


@pytest.mark.parametrize(("border_pixels", "level"), [(1, 255), (3, 0), (8, 128)])
def test_seam_is_found_within_a_border(border_pixels, level):
    padding = ((border_pixels, border_pixels),) * 2 + ((0, 0),)
    tiles = [np.pad(tile, padding, constant_values=level) for tile in make_tiles()[:2]]
    assert (find_seams(np.hstack(tiles)), find_seams(np.vstack(tiles))) == (([0.5], []), ([], [0.5]))


def test_mosaic_is_found_despite_blank_tiles_bars_and_unequal_sizes():
    first, second, *_ = make_tiles()
    sparse = np.zeros((540, 720, 3), np.uint8)
    sparse[:180, :240], sparse[180:360, 240:480] = first, second
    assert find_seams(sparse) == ([1 / 3], [1 / 3])
    assert find_seams(np.pad(np.hstack([first, second]), ((90, 90), (0, 0), (0, 0)))) == ([0.5], [])
    assert find_seams(np.hstack([cv2.resize(first, (320, 180)), second])) == ([pytest.approx(4 / 7, abs=0.005)], [])


def test_bars_banners_and_blank_frames_are_not_seams():
    frame = load_sample_frame()
    pillarboxed, with_banner = np.pad(frame[:, :256], ((0, 0), (256, 256), (0, 0))), frame.copy()
    with_banner[432:500, 50:600] = (20, 20, 120)
    for image in (frame, pillarboxed, with_banner, np.zeros_like(frame), frame[:4, :4]):
        assert find_seams(image) == ([], [])


def test_sampled_range_ends_at_the_largest_packets():
    sizes = [5000 if index % 50 == 0 else 900 if 120 <= index < 130 else 20 for index in range(200)]
    packets = [av.Packet(size) for size in sizes]
    for packet in packets[::50]:
        packet.is_keyframe = True
    quiet, active = select_active_ranges(packets, 3)
    assert (quiet, active.start, 120 < active.stop <= 130) == (range(1), 100, True)


def test_sampled_frames_include_a_brief_visit(tmp_path):
    frames = [render_scene([make_walk(0, 70, 80, 0, 400)], number)[0][::2, ::2] for number in range(100)]
    samples = open_recording(write_video(tmp_path / "a.mp4", frames, options={"g": "50"})).sample_frames(8)
    assert any(cv2.absdiff(sample, frames[0]).max(-1).clip(40).mean() > 40.5 for sample in samples)


@pytest.mark.slow
@pytest.mark.parametrize(("rotation", "position"), [(90, "on its side"), (180, "upside down"), (270, "on its side")])
def test_warning_names_the_rotation_that_is_needed(detector, rotation, position):
    frame = Viewport(-rotation % 360).transform_image(load_sample_frame())
    [warning] = check_frames([frame], detector)
    assert position in warning
    assert f'`rotate = {rotation}` under [cameras."front door"]' in warning
    assert check_frames([frame], detector, rotate=0) == []


@pytest.mark.slow
def test_wrong_rotate_value_is_corrected(detector):
    [warning] = check_frames([load_sample_frame()[::-1, ::-1].copy()], detector, Viewport(90), rotate=90)
    assert "`rotate = 270`" in warning


@pytest.mark.slow
def test_reid_warns_of_a_mosaic_unless_crop_is_set(tmp_path):
    path = write_video(tmp_path / "nvr.mp4", [np.hstack(make_tiles()[:2])] * 2)
    [warning] = mslg.reid(path).warnings
    assert "mosaic" in warning
    assert "`crop = [0, 0, 0.5, 1]` and `crop = [0.5, 0, 1, 1]`" in warning
    assert mslg.reid(path, site=Site(cameras={"nvr": {"crop": [0, 0, 1, 1]}})).warnings == []


@pytest.mark.slow
def test_live_camera_on_its_side_is_logged(detector, monkeypatch, caplog):
    monkeypatch.setattr(mounting, "_FIRST_INTERVAL_S", 0.01)
    stream = SimpleNamespace(viewport=FULL_VIEWPORT, latest=SimpleNamespace(rgb=np.rot90(load_sample_frame()).copy))
    with monitor_streams({"door": stream}, Site(), detector):
        wait_until(lambda: "`rotate = 90` under [cameras.door]" in caplog.text)


@pytest.mark.clips
@pytest.mark.parametrize("clip", ["tud-stadtmitte", "terrace-c0"])
def test_only_a_rotated_clip_gets_a_warning(detector, clip):
    frames = list(open_recording(Path(os.environ["MSLG_CLIPS"], f"{clip}.mp4")).sample_frames(8))
    assert check_frames(frames, detector) == []
    assert "`rotate = 270`" in check_frames(map(Viewport(90).transform_image, frames), detector)[0]
