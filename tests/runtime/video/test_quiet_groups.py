"""Deferring quiet groups of pictures changes no frame number, time or pixel."""

from dataclasses import replace

import av
import cv2
import numpy as np
import pytest

from harness.video import write_video
from mslg.runtime.video.activity import ActivityThresholds, PacketSizeMonitor
from mslg.runtime.video.deferred import DeferredGroup
from mslg.runtime.video.flicker import FlickerMap
from mslg.runtime.video.frames import QuietFrame
from mslg.runtime.video.overlays import OverlayMask
from mslg.runtime.video.packets import PacketInspector
from mslg.runtime.video.quiet_groups import LiveDecoder, QuietGroupFinder
from mslg.runtime.video.reader import VideoFile
from mslg.runtime.video.scene_changes import SceneMonitor
from tests.support.quiet_footage import (
    FPS,
    GROUP_FRAMES,
    draw_clock,
    draw_rain,
    make_visit,
    render_frames,
    write_recording,
)

THRESHOLDS = ActivityThresholds()
NO_SCANS = ActivityThresholds(max_faint_level_sum=-1)


@pytest.fixture(scope="module")
def frames():
    """Return nine groups' frames. A person passes between the key frames of the sixth."""
    return list(render_frames([make_visit(10.5, 11.5, 40, 60, height=40)], 18))


def read_frames(path, thresholds, fps=None, **options):
    video = VideoFile(path, fps)
    return list(video.read_frames(activity_thresholds=thresholds, **options)), video


def format_groups(frames):
    """Return a character for each group: `.` if it is quiet, and `D` if it is decoded."""
    return "".join("." if isinstance(frame, QuietFrame) else "D" for frame in frames[::GROUP_FRAMES])


def assert_same_frames(path, **options):
    """Compare with decoding everything, and return the frames."""
    (expected, expected_video), (actual, actual_video) = (
        read_frames(path, thresholds, **options) for thresholds in (None, THRESHOLDS)
    )
    assert [frame[:2] for frame in actual] == [frame[:2] for frame in expected]
    for actual_frame, expected_frame in [*zip(actual, expected, strict=True)][::7]:
        assert not expected_frame.decoded or np.array_equal(actual_frame.rgb(), expected_frame.rgb())
    assert actual_video.decode_errors == expected_video.decode_errors
    return actual


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264")),
        ("b_frames.mp4", {"bf": "2", "b_strategy": "0"}),
        ("slices.mp4", {"slices": "3"}),
        ("h265.mp4", {"codec": "libx265"}),
        ("h265.ts", {"codec": "libx265", "x265_parameters": "bframes=2:open-gop=0"}),
    ],
)
def test_quiet_groups_are_deferred_without_changing_frames(frames, tmp_path, name, options):
    assert format_groups(assert_same_frames(write_recording(tmp_path / name, frames, **options))) == "D....D..D"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("open_gop.mp4", {"bf": "2", "b_strategy": "0", "x264-params": "open-gop=1"}),
        ("open_gop_h265.mp4", {"codec": "libx265", "x265_parameters": "bframes=2:open-gop=1"}),
        ("intra_refresh.mp4", {"x264-params": "intra-refresh=1"}),
        ("intra_only.mp4", {"g": "1"}),
        ("b_frames.avi", {"bf": "2"}),
        ("mpeg4.mp4", {"codec": "mpeg4"}),
    ],
)
def test_groups_that_are_not_independent_are_decoded(frames, tmp_path, name, options):
    assert format_groups(assert_same_frames(write_recording(tmp_path / name, frames[:100], **options))) == "DDDDD"


def test_skipped_b_frames_resuming_and_stated_rate_keep_frame_numbers(frames, tmp_path):
    path = write_recording(tmp_path / "a.mp4", frames, bf="2", b_strategy="0")
    assert "." in format_groups(assert_same_frames(path, should_decode=lambda time_s: round(time_s * FPS) % 4 == 0))
    assert "." in format_groups(assert_same_frames(path, fps=4))
    resumed = assert_same_frames(path, indexed_frame_times=np.arange(70) / FPS)
    assert (resumed[0].number, format_groups(resumed)) == (41, "D..D..D")


@pytest.mark.parametrize("seed", range(6))
def test_damage_keeps_frame_numbers_and_is_reported(frames, tmp_path, seed):
    path, rng = write_recording(tmp_path / "a.ts", frames), np.random.default_rng(seed)
    data = path.read_bytes()
    start = 188 * int(rng.integers(len(data) // 188 // 4, len(data) // 188))
    replacement = [b"", bytes(188 * 3)][seed % 2]
    path.write_bytes(data[:start] + replacement + data[start + 188 * 3 :] if seed else data[:start])
    assert any(isinstance(frame, QuietFrame) for frame in assert_same_frames(path))


def test_joined_files_with_different_parameters_keep_their_pixels(frames, tmp_path):
    first = write_recording(tmp_path / "a.ts", frames[:80])
    second = write_recording(tmp_path / "b.ts", [frame[:144] for frame in frames[:100]], coder="0")
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert format_groups(assert_same_frames(tmp_path / "joined.ts")).count(".") >= 4


def test_change_too_slow_for_packet_sizes_is_decoded(tmp_path):
    def fade_in(frame, time_s, rng):
        frame[60:100, 100:116] += np.uint8(np.clip(3 * (time_s - 4), 0, 40))

    path = write_recording(tmp_path / "a.mp4", render_frames([], 16, draw=fade_in))
    blind_to_packets = ActivityThresholds(max_deviation_bytes=np.inf, max_noise_bytes=np.inf)
    groups = format_groups(read_frames(path, blind_to_packets)[0])
    assert groups.startswith("D.")
    assert "D" in groups[2:5]


def draw_bold_clock(frame, time_s, rng):
    cv2.putText(frame, f"12:00:{int(time_s + 0.5):02}", (200, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255), 2)


def draw_screen(frame, time_s, rng):
    frame[8:16, 20:32] = cv2.resize(rng.integers(256, size=(2, 3, 3), dtype=np.uint8), (12, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "codec"),
    [(draw_clock, "libx264"), (draw_clock, "libx265"), (draw_bold_clock, "libx264"), (draw_screen, "libx264")],
)
def test_persistent_small_change_is_quiet_but_hides_nobody(tmp_path, draw, codec):
    path = write_recording(tmp_path / "a.mp4", render_frames([make_visit(24.5, 25.5, height=40)], 30, draw=draw), codec)
    groups = format_groups(assert_same_frames(path))
    assert groups[12] == "D"
    assert groups.count(".") >= 6


def test_region_is_masked_only_while_it_keeps_changing_and_is_small():
    overlay, is_changed = OverlayMask((40, 80), 0.01), np.zeros((40, 80), bool)
    is_changed[10:12, 20:22] = True

    def is_masked_after(change_map):
        overlay.add_comparison(change_map)
        return overlay.is_masked.any()

    assert [is_masked_after(is_changed) for _ in range(5)] == [False, False, False, True, True]
    assert overlay.is_masked[is_changed].all()
    assert not is_masked_after(np.zeros_like(is_changed))
    assert not any(is_masked_after(np.roll(is_changed, 3 * step, 1)) for step in range(10))  # a walker
    is_changed[10:18, 20:28] = True
    assert not any(is_masked_after(is_changed) for _ in range(6))


@pytest.fixture(scope="module")
def noisy_frames():
    """Return the frames of `frames` with noise that packet sizes cannot tell from the person."""
    return list(render_frames([make_visit(10.5, 11.5, 40, 60, height=40)], 18, noise=3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.ts", {}), ("slices.mkv", {"slices": "3"}), ("refs.mp4", {"refs": "3"})]
)
def test_noisy_groups_are_deferred_after_sampling_their_packets(noisy_frames, tmp_path, name, options):
    path = write_recording(tmp_path / name, noisy_frames, qp="24", **options)
    assert format_groups(read_frames(path, ActivityThresholds(packet_sample_period_s=0))[0]) == "DDDDDDDDD"
    assert format_groups(assert_same_frames(path)) == "D....D..D"


@pytest.mark.parametrize(
    "options", [{"codec": "libx265", "x265_parameters": "bframes=0:qp=20"}, {"bf": "2", "qp": "24"}]
)
@pytest.mark.slow
def test_noisy_groups_that_cannot_be_sampled_safely_are_decoded(noisy_frames, tmp_path, options):
    assert set(
        format_groups(assert_same_frames(write_recording(tmp_path / "a.mp4", noisy_frames[:80], **options)))
    ) == {"D"}


def draw_flicker(frame, time_s, rng):
    """Brighten a speck in two of every three groups, which is too irregular for an overlay."""
    if time_s % 6 > 2.5 and time_s % 1 > 0.45:
        frame[52:60, 48:52] = cv2.add(frame[52:60, 48:52], (24, 24, 24, 0))


@pytest.fixture(scope="module")
def flickering_path(tmp_path_factory):
    """Return noisy footage with a flickering speck, which a person crosses between the key frames of group 9."""
    frames = render_frames([make_visit(18.5, 19.5, 30, 50, height=40)], 24, 3, draw_flicker)
    return write_recording(tmp_path_factory.mktemp("flicker") / "a.ts", frames, qp="24")


@pytest.mark.slow
def test_flickering_speck_is_scanned_once_and_hides_nobody(flickering_path, monkeypatch):
    assert format_groups(read_frames(flickering_path, NO_SCANS)[0]).count("D") > 6
    scan_results, scan_packets = [], SceneMonitor._scan_packets

    def record_result(*arguments):
        scan_results.append(scan_packets(*arguments))
        return scan_results[-1]

    monkeypatch.setattr(SceneMonitor, "_scan_packets", record_result)
    assert format_groups(assert_same_frames(flickering_path)) == "D........D.D"
    assert scan_results == [True]


@pytest.mark.slow
def test_live_decoder_learns_to_ignore_a_flickering_speck(flickering_path):
    images = decode_live(flickering_path, lambda index: True)
    decoded_indices = [index for index, image in enumerate(images) if image is not None]
    assert [index for index in decoded_indices if 100 <= index < 200] == [*range(100, 181, 20), *range(186, 200)]


def test_flicker_map_ignores_only_faint_changes_in_a_small_area_for_a_limited_time():
    flicker, is_flickering = FlickerMap((40, 80), THRESHOLDS), np.zeros((40, 80), bool)
    is_flickering[10, 20] = True

    def count_ignored_blocks(level):
        return np.count_nonzero(~flicker.find_changes(np.full((40, 80), level, np.uint8), 12))

    flicker.add_blocks(is_flickering)
    assert [count_ignored_blocks(level) for level in (13, 32, 33)] == [9, 9, 0]
    for _ in range(300):
        flicker.count_comparison()
    assert count_ignored_blocks(13) == 0
    is_flickering[10, 20:30] = True
    flicker.add_blocks(is_flickering)
    assert count_ignored_blocks(13) == 0


@pytest.mark.parametrize("declared_fps", [FPS, 60, 90_000])
def test_packets_are_sampled_by_their_timestamps_if_the_declared_rate_is_too_high(noisy_frames, tmp_path, declared_fps):
    with av.open(write_recording(tmp_path / "a.mp4", noisy_frames[60:140], qp="24")) as container:
        finder = QuietGroupFinder(container.streams.video[0], declared_fps, THRESHOLDS)
        items = finder.defer_groups(container.demux(video=0))
        assert [item.timestamps[0] for item in items if isinstance(item, DeferredGroup)] == [2 * 10_240]


@pytest.mark.slow
def test_rigid_person_on_plain_floor_is_found_by_motion_vectors(tmp_path, monkeypatch):
    def draw_plain_scene(frame, time_s, rng):
        frame[:] = 150
        if 6.35 < time_s < 7.75:
            left = round(40 + 20 * (time_s - 6.4))
            frame[40:80, left : left + 16] = make_visit(0, 0, height=40)[-1]

    path = write_recording(tmp_path / "a.mp4", render_frames([], 12, 3, draw_plain_scene), qp="22")
    blind_to_pixels = ActivityThresholds(sample_changed_levels=255)
    assert format_groups(read_frames(path, blind_to_pixels)[0]) == "D..D.D"
    assert format_groups(read_frames(path, replace(blind_to_pixels, min_motion_pixels=np.inf))[0]) == "D....D"


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_renumbered_packet_differs_only_in_its_counter(frames, tmp_path, name, codec):
    with av.open(write_recording(tmp_path / name, frames[:40], codec)) as container:
        inspector = PacketInspector(container.streams.video[0])
        packets = list(container.demux(video=0))[GROUP_FRAMES + 1 : 2 * GROUP_FRAMES]
        for index, packet in enumerate(packets):
            assert bytes(packet).endswith(bytes(inspector.renumber_packet(packets, index, index))[1:])
        renumbered = [
            inspector.renumber_packet(packets, index, new_index) for new_index, index in enumerate((4, 9, 17))
        ]
        assert bytes(inspector.renumber_packet(renumbered, 2, 17)) == bytes(inspector.renumber_packet(packets, 17, 17))
        assert inspector.renumber_packet(packets[:5] + packets[6:], 7, 0) is None  # a packet was lost


def test_key_frames_are_compared_less_often_while_packet_sizes_are_quiet(tmp_path, monkeypatch):
    compared_times_s, end_span = [], SceneMonitor.end_span

    def record_time(monitor, packet, *arguments):
        compared_times_s.append(packet.pts * packet.time_base)
        return end_span(monitor, packet, *arguments)

    monkeypatch.setattr(SceneMonitor, "end_span", record_time)
    # The person is there for exactly one group, so only its key frame shows them.
    path = write_recording(tmp_path / "a.mp4", render_frames([make_visit(16, 17.95, 100, 100)], 22, noise=0))
    assert format_groups(assert_same_frames(path))[7:9] == "DD"
    assert compared_times_s[:2] == [4, 12]


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_filler_data_is_not_counted(frames, tmp_path, name):
    rate = {"qp": None, "b": "2M", "maxrate": "2M", "bufsize": "200k", "qmin": "28", "x264-params": "filler=1"}
    path = write_recording(tmp_path / name, frames, **rate)
    with av.open(path) as container:
        inspector = PacketInspector(container.streams.video[0])
        packets = [packet for packet in container.demux(video=0) if packet.size][45:55]
        assert min(packet.size for packet in packets) > 20_000
        assert max(inspector.summarize_packet(packet).slice_bytes for packet in packets) < 100
    assert format_groups(assert_same_frames(path))[3:6] == "..D"


@pytest.mark.parametrize("noise_bytes", [0, 3, 7, 10, 14, 20, 100])
def test_noise_in_packet_sizes_never_hides_a_small_person(noise_bytes):
    rng, monitor = np.random.default_rng(noise_bytes), PacketSizeMonitor(25, THRESHOLDS)
    for group_index in range(400):
        sizes = rng.normal(1000, noise_bytes, 49)
        if has_person := group_index % 4 == 3:
            start = rng.integers(0, 34)
            sizes[start : start + 15] += [90] + [12] * 14
        monitor.start_group()
        for size in sizes:
            monitor.add_packet(round(size))
        assert not (has_person and monitor.is_quiet)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_unsampled_mjpeg_frames_are_decoded_only_on_request(frames, tmp_path, name, monkeypatch):
    path = write_video(tmp_path / name, frames[100:120], codec="mjpeg", pixels="yuvj420p")
    expected = [(*frame[:2], frame.rgb().tobytes()) for frame in VideoFile(path).read_frames()]
    deferred_packets = []
    with monkeypatch.context() as patch:
        patch.setattr(
            "mslg.runtime.video.decoding.decode_image",
            lambda _, packet, frame: deferred_packets.append(packet) or (frame, True),
        )
        for frame in VideoFile(path).read_frames(lambda time_s: round(time_s * FPS) % 5 == 0):
            frame.rgb()
    assert len(deferred_packets) == 16
    assert [(*frame[:2], frame.rgb().tobytes()) for frame in VideoFile(path).read_frames(lambda _: False)] == expected


def decode_live(path, may_defer):
    """Return each packet's RGB frame, or None if it was held back. `may_defer` takes the frame's index."""
    with av.open(path) as container:
        decoder = LiveDecoder(container.streams.video[0], FPS, THRESHOLDS)
        packets = (packet for packet in container.demux(video=0) if packet.size)
        outputs = [decoder.decode_packet(packet, may_defer(index)) for index, packet in enumerate(packets)]
        return [output and output[0].to_ndarray(format="rgb24") for output in outputs]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_live_decoder_catches_up_for_a_person_or_on_request(frames, tmp_path, codec):
    path = write_recording(tmp_path / "a.ts", frames, codec)
    expected, actual = decode_live(path, lambda index: False), decode_live(path, lambda index: index != 70)
    decoded_indices = [index for index, image in enumerate(actual) if image is not None]
    assert [index for index in decoded_indices if 40 <= index <= 115] == [40, 60, 70, 80, 100, *range(105, 116)]
    assert all(np.array_equal(actual[index], expected[index]) for index in decoded_indices)


def test_live_decoder_samples_noisy_packets_and_catches_up_within_a_window(noisy_frames, tmp_path):
    path = write_recording(tmp_path / "a.ts", noisy_frames, qp="24")
    expected, actual = decode_live(path, lambda index: False), decode_live(path, lambda index: True)
    decoded_indices = [index for index, image in enumerate(actual) if image is not None]
    assert [index for index in decoded_indices if 40 <= index < 120] == [40, 60, 80, 100, *range(106, 120)]
    assert all(np.array_equal(actual[index], expected[index]) for index in decoded_indices)


@pytest.mark.slow
def test_sampling_backs_off_while_it_saves_nothing(tmp_path, monkeypatch):
    path = write_recording(tmp_path / "a.ts", render_frames([], 18, draw=draw_rain, size=(64, 96)), g="10")
    sampled_times_s, sample_packets = set(), SceneMonitor.sample_packets

    def record_time(monitor, packets, deviations):
        sampled_times_s.add(packets[0].pts * packets[0].time_base)
        return sample_packets(monitor, packets, deviations)

    monkeypatch.setattr(SceneMonitor, "sample_packets", record_time)
    assert not any(isinstance(frame, QuietFrame) for frame in read_frames(path, THRESHOLDS)[0])
    assert sorted(sampled_times_s) == [1, 2, 3, 4, 5, 6, 8, 12, 16]
    sampled_times_s.clear()
    decode_live(path, lambda index: True)
    assert 3 <= len(sampled_times_s) <= 8


def test_live_decoder_holds_back_nothing_if_frames_are_reordered(frames, tmp_path):
    assert all(image is not None for image in decode_live(write_recording(tmp_path / "a.ts", frames, bf="2"), bool))
