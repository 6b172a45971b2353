import struct
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.video import write_video
from mslg import MslgError
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.sampling import GridSampler
from mslg.runtime.video.discovery import expand_source
from mslg.runtime.video.image_sequences import read_sequence_fps
from mslg.runtime.video.reader import open_recording
from mslg.runtime.video.result_names import make_result_names
from mslg.runtime.video.timestamps import TimestampNormalizer
from tests.support.footage import make_walk, render_scene


def render_frames(count=12):
    return [render_scene([make_walk(0, 0, count, 0, 400)], number)[0] for number in range(count)]


def read_video(path):
    """Return the frame numbers, frame times, RGB images and decode errors of the recording at `path`."""
    video = open_recording(path)
    numbers, times, images = zip(
        *((number, time_s, rgb()) for number, time_s, rgb, _ in video.read_frames()), strict=True
    )
    return list(numbers), np.array(times), np.array(images), video.decode_errors


def assert_images_close(images, expected):
    assert images.shape == np.shape(expected)
    assert np.abs(images.astype(int) - expected).mean((1, 2, 3)).max() < 4.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("b frames é 100%d.mp4", "libx264", "yuv420p"),
        ("cam:1.mkv", "libx265", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("b-frames.avi", "libx264", "yuv420p"),
        ("a.mov", "libx264", "yuv444p"),
        ("a.ts", "libx264", "yuv420p"),
        ("raw.h264", "libx264", "yuv420p"),
        ("grey.mkv", "ffv1", "gray"),
    ],
)
def test_common_codecs_and_containers_are_decoded(tmp_path, name, codec, pixels):
    numbers, times, images, decode_errors = read_video(
        write_video(tmp_path / name, render_frames(), codec=codec, pixels=pixels)
    )
    assert (numbers, decode_errors) == (list(range(1, 13)), [])
    np.testing.assert_allclose(times, np.arange(12) / 10, atol=1e-3)
    assert_images_close(images, render_frames())


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_variable_frame_rate_times_are_relative_to_first_frame(tmp_path, name):
    times = np.cumsum([0, 0.04, 0.04, 0.5, 0.1, 0.033, 2, 0.04, 0.04, 0.3, 0.1, 0.1])
    numbers, actual_times, _, decode_errors = read_video(write_video(tmp_path / name, render_frames(), 3600 + times))
    assert (numbers, decode_errors) == (list(range(1, 13)), [])
    np.testing.assert_allclose(actual_times, times, atol=2e-3)


@pytest.mark.parametrize(("matrix", "turns"), [((0, 1, -1, 0), 1), ((-1, 0, 0, -1), 2), ((0, -1, 1, 0), 3)])
def test_rotation_matrix_is_applied(tmp_path, matrix, turns):
    path = write_video(tmp_path / "phone.mp4", [np.rot90(image, turns) for image in render_frames()])
    data = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    assert_images_close(read_video(path)[2], render_frames())


def test_odd_sizes_and_non_square_pixels_are_decoded_at_display_size(tmp_path):
    odd = [image[:239, :477] for image in render_frames()]
    assert_images_close(read_video(write_video(tmp_path / "odd.webm", odd, codec="libvpx-vp9"))[2], odd)
    narrow = [cv2.resize(image, (360, 240)) for image in render_frames()]
    assert_images_close(
        read_video(write_video(tmp_path / "narrow.mp4", narrow, aspect=Fraction(4, 3)))[2], render_frames()
    )


@pytest.mark.slow
def test_resolution_change_and_timestamp_reset_are_normalized(tmp_path):
    large = [cv2.resize(image, (960, 480)) for image in render_frames(30)]
    parts = write_video(tmp_path / "a.ts", render_frames(30)), write_video(tmp_path / "b.ts", large)
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    _, times, images, _ = read_video(tmp_path / "joined.ts")
    np.testing.assert_allclose(times, np.arange(60) / 10, atol=1e-3)
    assert_images_close(images, render_frames(30) * 2)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_file_yields_remaining_frames_and_reports_truncation(tmp_path, name):
    path = write_video(tmp_path / name, render_frames(60), options={"g": "5"}, muxer={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    numbers, _, _, decode_errors = read_video(path)
    assert 20 < len(numbers) < 40
    assert "of 6.0 s" in decode_errors[-1]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv", "a.avi"])
def test_frames_after_corruption_keep_their_numbers_and_times(tmp_path, name):
    path = write_video(tmp_path / name, render_frames(60), options={"g": "5"})
    data = bytearray(path.read_bytes())
    start, size = len(data) * 4 // 10, len(data) // 6
    data[start : start + size] = bytes(size)
    path.write_bytes(data)
    numbers, times, images, decode_errors = read_video(path)
    assert (numbers[-1], round(times[-1], 2)) == (60, 5.9)
    assert_images_close(images[-5:], render_frames(60)[-5:])
    assert decode_errors


def test_image_sequence_uses_natural_order_and_reports_unreadable_frame(tmp_path):
    for number, image in enumerate(render_frames(), 1):
        cv2.imwrite(str(tmp_path / f"frame{number}.png"), image[..., ::-1])
    (tmp_path / "frame12.png").write_text("cut off")
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nframeRate=4\n")
    _, times, images, decode_errors = read_video(tmp_path)
    assert np.array_equal(images[:11], render_frames()[:11])
    assert (times[4], decode_errors) == (1, ["unreadable frame frame12.png"])


@pytest.mark.parametrize(
    ("lines", "fps"),
    [("frameRate = 12,5", 12.5), (";frameRate=30\nFRAMERATE='4' # slow", 4), ("frameRate=30000/1001", 30000 / 1001)],
)
def test_sequence_frame_rate_is_parsed(tmp_path, lines, fps):
    (tmp_path / "seqinfo.ini").write_text(f"[Sequence]\n{lines}\nseqLength=600\n")
    assert read_sequence_fps(tmp_path) == fps


@pytest.mark.parametrize("value", ["", "0", "-25", "fast", "1/0"])
def test_invalid_sequence_frame_rate_is_rejected(tmp_path, value):
    (tmp_path / "seqinfo.ini").write_text(f"[Sequence]\nframeRate={value}\nseqLength=600\n")
    with pytest.raises(MslgError, match="frameRate must be a positive number"):
        read_sequence_fps(tmp_path)


def test_excessive_resolution_is_rejected_before_decoding(tmp_path):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W12000 H8000 F25:1 C420\nFRAME\n")
    with pytest.raises(MslgError, match="over the limit"):
        open_recording(tmp_path / "huge.y4m")


@given(st.lists(st.none() | st.floats(0, 1e5), min_size=1, max_size=30))
def test_normalized_times_start_at_zero_and_strictly_increase(timestamps):
    normalizer = TimestampNormalizer(0.04, max_gap_s=3600)
    times = [normalizer.normalize_timestamp(*pair) for pair in pairwise([*timestamps, None])]
    assert times[0] == 0
    assert (np.diff(times) > 0).all()


def test_directories_expand_and_colliding_result_names_are_disambiguated(tmp_path):
    for name in ("mon/door.mp4", "tue/door.mp4", "tue/hall.mp4", "tue/hall.avi", "tue/x.annotated.mp4", "yard.MOV"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert make_result_names(expand_source(tmp_path).files) == ["mon_door", "tue_door", "hall_avi", "hall_mp4", "yard"]


def test_non_utf8_metadata_does_not_prevent_decoding(tmp_path):
    path = write_video(tmp_path / "a.mkv", render_frames())
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xc4\xd6\xdc\xff"))
    assert_images_close(read_video(path)[2], render_frames())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_frame_skipping_preserves_numbers_times_and_sampled_pixels(tmp_path, name, codec):
    path = write_video(tmp_path / name, render_frames(60), codec=codec, fps=25)
    numbers, times, images, _ = read_video(path)
    sampler = GridSampler(25, TrackingConfig())
    frames = list(open_recording(path).read_frames(sampler.should_decode))
    assert [(frame.number, frame.time_s) for frame in frames] == list(zip(numbers, times, strict=True))
    sampled_frames = [frame for frame in frames if frame.decoded and sampler.should_sample(frame.time_s)]
    assert np.array_equal([frame.rgb() for frame in sampled_frames], images[::5])
    assert sum(frame.decoded for frame in frames) < 60


def test_grown_file_resumes_at_key_frame_near_last_indexed_frame(tmp_path):
    path = write_video(tmp_path / "a.ts", render_frames(80), options={"g": "10"})
    numbers, times, images, _ = read_video(path)
    frames = list(open_recording(path).read_frames(indexed_frame_times=times[:60]))
    first_index = frames[0].number - 1
    assert 30 <= first_index <= 60
    assert [frame.number for frame in frames] == numbers[first_index:]
    np.testing.assert_allclose([frame.time_s for frame in frames], times[first_index:])
    assert np.array_equal(frames[-1].rgb(), images[-1])


def test_result_names_are_distinct_in_a_large_archive():
    paths = [Path(f"nvr/cam{number % 8}/{number // 8}.mp4") for number in range(20_000)]
    names = make_result_names(paths)
    assert (len(set(names)), names[9]) == (20_000, "cam1_1")


def test_outlier_timestamp_does_not_shift_other_frames():
    normalizer = TimestampNormalizer(0.1)
    times = [normalizer.normalize_timestamp(*pair) for pair in pairwise([5, 5.1, 900, 5.3, 0, 5.5, None])]
    np.testing.assert_allclose(times, np.arange(6) / 10)


@pytest.mark.slow
@pytest.mark.parametrize(("second_start_s", "gap_s"), [(100, 0), (202, 0), (300, 97), (50_000, 0)])
def test_concatenated_segments_keep_all_frames_and_only_plausible_gaps(tmp_path, second_start_s, gap_s):
    segments = [
        write_video(tmp_path / f"{start_s}.ts", render_frames(30), start_s + np.arange(30) / 10)
        for start_s in (200, second_start_s)
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(segment.read_bytes() for segment in segments))
    numbers, times, images, decode_errors = read_video(tmp_path / "joined.ts")
    assert numbers == list(range(1, 61))
    np.testing.assert_allclose(times, np.arange(60) / 10 + gap_s * (np.arange(60) >= 30), atol=2e-3)
    assert_images_close(images, render_frames(30) * 2)
    assert gap_s or decode_errors == []
    video = open_recording(tmp_path / "joined.ts")
    assert video.duration_s == pytest.approx(6 + gap_s, abs=0.25)
    assert [frame.number for frame in video.read_frames(GridSampler(10, TrackingConfig()).should_decode)] == numbers


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.h264", "libx264"), ("a.mjpeg", "mjpeg")])
@pytest.mark.parametrize("fps", [7, 0.2])
def test_fps_override_applies_to_all_formats(tmp_path, name, codec, fps):
    path = write_video(tmp_path / name, render_frames(), codec=codec, pixels="yuvj420p")
    video = open_recording(path, fps)
    np.testing.assert_allclose([frame.time_s for frame in video.read_frames(lambda time_s: False)], np.arange(12) / fps)
    assert (video.duration_s, video.decode_errors, video.is_rate_assumed) == (pytest.approx(12 / fps), [], False)
    assert open_recording(path).is_rate_assumed == (name != "a.mp4")
