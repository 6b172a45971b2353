"""Lost packets cost only the frames that they held, and are reported, in files and in live streams."""

from functools import cache

import av
import cv2
import numpy as np
import pytest

from harness.servers import wait_until
from harness.video import write_video
from mslg.config import Site
from mslg.runtime.video.activity import ActivityThresholds
from mslg.runtime.video.damage import describe_times
from mslg.runtime.video.lost_references import ReferenceLossMonitor
from mslg.runtime.video.metadata import MetadataResolver
from mslg.runtime.video.reader import open_recording
from mslg.runtime.video.streams import Stream
from tests.support.footage import make_walk, render_scene

FRAME_COUNT, GROUP_FRAMES = 60, 20
CODEC_OPTIONS = {
    "libx264": {"x264-params": "keyint=20:scenecut=0:bframes=0"},
    "libx265": {"x265-params": "log-level=none:keyint=20:scenecut=0:bframes=0:open-gop=0", "preset": "ultrafast"},
}
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@cache
def render_frames():
    walks = [make_walk(0, 0, FRAME_COUNT, 0, 400)]
    return [cv2.resize(render_scene(walks, number)[0], (128, 64)) for number in range(FRAME_COUNT)]


@pytest.fixture(scope="module", params=CODEC_OPTIONS)
def original(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("damage") / "original.mp4"
    return write_video(path, render_frames(), codec=request.param, options=CODEC_OPTIONS[request.param])


def drop_packets(source, path, indices):
    with av.open(source) as container, av.open(path, "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        for index, packet in enumerate(container.demux(video=0)):
            if packet.size and index not in indices:
                packet.stream = stream
                output.mux(packet)
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize("indices", [[5, 45], range(23, 38), [GROUP_FRAMES]])
def test_frames_after_lost_packets_keep_their_numbers_and_times(original, tmp_path, name, indices):
    video = open_recording(drop_packets(original, tmp_path / name, indices))
    frames = list(video.read_frames(activity_thresholds=ActivityThresholds()))
    with av.open(video.path) as container:  # H.264 drops some frames after a lost key frame, in any player
        min_count = FRAME_COUNT - len(indices) if container.streams.video[0].name == "hevc" else 0
        assert len(frames) == max(min_count, len(list(container.decode(video=0))))
    assert [frame.time_s for frame in frames] == pytest.approx([(frame.number - 1) / 10 for frame in frames])
    assert frames[-1].number == FRAME_COUNT
    assert video.decode_errors[0].startswith("damaged frames")
    assert f" {max(indices[0] - 1, 0) // 10}." in video.decode_errors[0]


def test_lost_packets_are_reported_without_timestamps(original, tmp_path):
    with av.open(original) as container:
        path = tmp_path / f"a.{container.streams.video[0].name}"
    video = open_recording(drop_packets(original, path, [5]))
    assert len(list(video.read_frames())) == FRAME_COUNT - 1
    assert video.decode_errors[0].startswith("damaged frames")


def test_lost_group_of_pictures_is_reported_as_missing(original, tmp_path):
    video = open_recording(drop_packets(original, tmp_path / "a.mp4", range(GROUP_FRAMES, 2 * GROUP_FRAMES)))
    assert list(video.read_frames())[-1].time_s == pytest.approx(5.9)
    assert video.decode_errors == ["missing frames at 1.9 s"]


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
def test_missing_first_key_frame_is_reported_and_delays_the_start(original, tmp_path, suffix):
    video = open_recording(drop_packets(original, tmp_path / f"door_2027-01-04_09-00-00Z{suffix}", range(5)))
    frames = list(video.read_frames())
    assert (len(frames), video.decode_errors) == (FRAME_COUNT - GROUP_FRAMES, ["no key frame in the first 1.5 s"])
    assert np.abs(frames[0].rgb().astype(int) - render_frames()[GROUP_FRAMES]).mean() < 10
    assert f"{MetadataResolver(Site()).resolve_start(video, 'door').time:%S.%f}" == "01.500000"


@pytest.mark.parametrize(
    ("options", "pixels"),
    [
        ("bframes=3:b-pyramid=normal:open-gop=1:keyint=25", "yuv420p"),
        ("interlaced=1", "yuv420p"),
        ("slices=3:intra-refresh=1:keyint=10", "yuv420p"),
        ("cqm=jvt", "yuv444p"),
        ("cqm4=" + ",".join(map(str, range(30, 14, -1))), "yuv420p"),
        ("cabac=0:8x8dct=0:weightp=0:bframes=0", "yuv420p"),
    ],
)
def test_loss_monitor_reports_only_a_lost_reference_frame(tmp_path, options, pixels):
    path = write_video(tmp_path / "a.ts", render_frames(), pixels=pixels, options={"x264-params": options})
    with av.open(path) as container:
        stream, packets = container.streams.video[0], list(container.demux(video=0))
        assert not any(map(ReferenceLossMonitor(stream).follows_loss, packets))
        assert sum(map(ReferenceLossMonitor(stream).follows_loss, packets[:1] + packets[2:])) == 1


def read_decode_errors(path, content):
    path.write_bytes(content)
    video = open_recording(path)
    list(video.read_frames(lambda time_s: False))
    return video.decode_errors


@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("a.ts", {}),
        ("a.m2ts", {}),
        ("a.flv", {}),
        ("a.flv", {"flvflags": "no_duration_filesize"}),
        ("a.mkv", {}),
        ("a.mkv", {"live": "1"}),
    ],
)
def test_truncation_is_reported_at_any_offset_and_an_intact_file_has_no_errors(tmp_path, name, muxer):
    path = write_video(tmp_path / name, render_frames(), options={"g": "20"}, muxer=muxer)
    content = path.read_bytes()
    assert read_decode_errors(path, content) == []
    sizes = np.random.default_rng(0).integers(len(content) // 2, len(content), 8) | 1  # odd, so inside a TS packet
    for size in [*sizes, len(content) - 1]:
        assert "truncated at" in read_decode_errors(path, content[:size])[-1]
    assert "truncated at" in read_decode_errors(path, content[:-2000] + bytes(2000))[-1]


def test_zero_filled_tail_of_a_raw_stream_is_reported(original, tmp_path):
    with av.open(original) as container:
        path = drop_packets(original, tmp_path / f"a.{container.streams.video[0].name}", [])
    content = path.read_bytes()
    assert read_decode_errors(path, content) == []
    assert "truncated at" in read_decode_errors(path, content[:-2000] + bytes(2000))[-1]


def test_last_frame_is_decoded_so_that_its_truncation_is_reported(tmp_path):
    options = {"x264-params": "bframes=2:b-adapt=0:b-pyramid=none:scenecut=0", "crf": "5"}
    path = write_video(tmp_path / "a.mp4", render_frames()[:10], options=options, muxer={"movflags": "faststart"})
    assert read_decode_errors(path, path.read_bytes()[:-20])[0].startswith("damaged frames")


def test_program_stream_keeps_the_frames_that_have_no_timestamp(tmp_path):
    video = open_recording(write_video(tmp_path / "a.vob", render_frames()))
    assert (len(list(video.read_frames(lambda time_s: False))), video.decode_errors) == (FRAME_COUNT, [])


def test_many_errors_are_summarized():
    assert describe_times([1, 2, 10, 20, 30, 40]) == (
        "between 1.0 s and 2.0 s, at 10.0 s, at 20.0 s, and 2 more time(s) until 40.0 s"
    )


def test_live_stream_continues_after_lost_packets_and_warns_once(original, tmp_path, monkeypatch, caplog):
    path, times_s = drop_packets(original, tmp_path / "a.ts", [0, 1, 25, 45]), []
    monkeypatch.setattr(Stream, "_open_container", lambda self: av.open(path))
    monkeypatch.setattr("mslg.runtime.video.streams._RETRY_INTERVAL_S", 600)
    stream = Stream("rtsp://127.0.0.1/door", times_s.append)
    wait_until(lambda: "ended" in stream.health.error)
    stream.close()
    assert (len(times_s), caplog.text.count("packets are being lost")) == (FRAME_COUNT - GROUP_FRAMES - 2, 1)
