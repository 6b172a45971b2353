"""Measure what skipping quiet groups of pictures saves, and whether it misses anyone.

    python -m benchmarks quiet_footage CLIPS_DIRECTORY CACHE_DIRECTORY speed|misses [RECORDING...]

The synthetic footage is the background of pets09 with sensor noise, crossed by a walker who is cut out of terrace-c0.
`speed` indexes it in 1080p with someone in view 5% of the time, and likewise terrace-c0's own frames, looped. It times
indexing alone and the whole command, for all recordings or the named ones. `misses` counts the brief passes between
two key frames that fall in a quiet group, and those of them that indexing finds if it decodes every group.
"""

import sys
import tempfile
import time
from contextlib import closing
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from commands import MSLG, measure_command_cpu

from mslg import Embedder
from mslg.evaluation.speed import decode_every_frame
from mslg.images import crop_image
from mslg.runtime.detection.detector import Detector
from mslg.runtime.pipeline.indexing.indexer import IndexingJob, index_video
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.video.activity import ActivityThresholds
from mslg.runtime.video.frames import QuietFrame
from mslg.runtime.video.reader import VideoFile

FPS, GROUP_FRAMES = 25, 50
X264 = {"preset": "veryfast", "bf": "0", "g": "50", "sc_threshold": "0", "tune": "zerolatency", "threads": "1"}
X265 = "keyint=50:bframes=0:scenecut=0:log-level=none:pools=none:frame-threads=1"
clips_directory, cache_directory = map(Path, sys.argv[1:3])


class Visit(NamedTuple):
    first_frame: int
    frame_count: int
    height: int
    left: int
    top: int
    gap_width: int  # the walker emerges at `left`, and is hidden again beyond this many pixels
    opacity: float = 1
    is_rigid: bool = False  # if so, one pose appears whole, slides across the gap and vanishes


@cache
def load_background():
    frames = islice(VideoFile(clips_directory / "pets09.mp4").read_frames(), 0, 300, 30)
    return np.median([frame.rgb() for frame in frames], 0).astype(np.uint8)


@cache
def load_walker():
    """Return 100 consecutive RGBA crops of a walking person."""
    truth = np.loadtxt(clips_directory / "terrace-c0.gt.txt", delimiter=",")
    boxes = {int(row[0]): np.r_[row[2:4], row[2:4] + row[4:6]] for row in truth[truth[:, 1] == 1]}
    frames = VideoFile(clips_directory / "terrace-c0.mp4").read_frames()
    empty_scene, crops = next(frames).rgb(), []
    for frame in islice(frames, 150, 250):
        crop, background = (crop_image(image, boxes[frame.number]) for image in (frame.rgb(), empty_scene))
        is_person = cv2.blur(cv2.absdiff(crop, background).max(2), (3, 3)) > 25
        crops.append(np.dstack([crop, 255 * is_person.astype(np.uint8)]))
    return crops


def draw_walker(background, visit, step):
    """Return a copy of `background` with the walker at frame `step` of `visit`."""
    crops, width = load_walker(), round(0.45 * visit.height)
    crop = crops[50 if visit.is_rigid else min(step, 2 * len(crops) - 1 - step)]
    crop = cv2.resize(crop, (width, visit.height), interpolation=cv2.INTER_AREA).astype(np.float32)
    path_ends = (0, visit.gap_width - width) if visit.is_rigid else (-width, visit.gap_width)
    shift = np.float32([[1, 0, np.interp(step, [0, visit.frame_count], path_ends)], [0, 1, 0]])
    layer = cv2.warpAffine(crop, shift, (visit.gap_width, visit.height))
    image, alpha = background.copy(), visit.opacity * layer[..., 3:] / 255
    gap = image[visit.top : visit.top + visit.height, visit.left : visit.left + visit.gap_width]
    gap[:] = (alpha * layer[..., :3] + (1 - alpha) * gap).round()
    return image


def render_walkers(size, visits, group_count, has_plain_floor=False):
    """Yield the YUV planes of each frame of the synthetic scene."""
    background = cv2.resize(load_background(), size[::-1], interpolation=cv2.INTER_CUBIC)
    if has_plain_floor:
        background[size[0] // 2 :] = 150
    empty_planes = cv2.cvtColor(background, cv2.COLOR_RGB2YUV_I420)
    for index in range(group_count * GROUP_FRAMES):
        planes = empty_planes
        for visit in visits:
            if 0 <= (step := index - visit.first_frame) < visit.frame_count:
                planes = cv2.cvtColor(draw_walker(background, visit, step), cv2.COLOR_RGB2YUV_I420)
        yield planes


def render_terrace(size):
    """Yield the YUV planes of terrace-c0, forwards and backwards: 8 empty groups, then 12 with a visit of 14 s."""
    images = [frame.rgb() for frame in islice(VideoFile(clips_directory / "terrace-c0.mp4").read_frames(), 300)]
    for frame_count in (100, 100, 300):
        for image in images[:frame_count] + images[:frame_count][::-1]:
            yield cv2.cvtColor(cv2.resize(image, size[::-1], interpolation=cv2.INTER_CUBIC), cv2.COLOR_RGB2YUV_I420)


def encode_footage(name, size, noise, codec, options, clean_frames, has_clock=False):
    """Return the path of the footage, and encode it unless it is cached. `noise` is in grey levels."""
    if (path := cache_directory / f"{name}.mkv").exists():
        return path
    (height, width), rng = size, np.random.default_rng(0)
    noise_pool = rng.normal(0, noise, (3 * height, 2 * width)).round().astype(np.int8)
    with av.open(path.with_suffix(".part"), "w", format="matroska") as output:
        stream = output.add_stream(codec, rate=FPS, options=options, width=width, height=height)
        for index, planes in enumerate(clean_frames):
            top, left = rng.integers(size)
            planes = cv2.add(planes, noise_pool[top : top + len(planes), left : left + width], dtype=cv2.CV_8U)
            if has_clock:
                cv2.putText(planes, time.strftime("%X", time.gmtime((index + 11) / FPS)), (20, 20), 0, 0.5, 235)
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts = index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path.with_suffix(".part").rename(path)


def repeat_groups(source, group_indices):
    """Return the path of a video of the groups of `source` at `group_indices`, made without encoding."""
    with av.open(source) as container, av.open(path := source.with_suffix(".mp4"), "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        packets = [packet for packet in container.demux(video=0) if packet.size]
        selected = (packets[GROUP_FRAMES * group + offset] for group in group_indices for offset in range(GROUP_FRAMES))
        for index, original in enumerate(selected):
            packet = av.Packet(bytes(original))
            packet.stream, packet.time_base, packet.is_keyframe = stream, original.time_base, original.is_keyframe
            packet.pts = packet.dts = round(index / FPS / original.time_base)
            packet.duration = original.duration
            output.mux(packet)
    return path


def measure_cpu_s(function, *arguments):
    start_s = time.process_time()
    result = function(*arguments)
    return time.process_time() - start_s, result


def make_recordings():
    """Return the path of each 1080p recording, in which someone is in view 5% of the time."""
    size, visit = (1080, 1920), Visit(6 * GROUP_FRAMES + 20, 6 * FPS, 300, 400, 500, 1100)
    walker_groups = [*[*range(1, 6)] * 5, *range(6, 11), *[*range(1, 6)] * 6]
    terrace_groups = [*[*range(8)] * 8, *range(8, 20), *[*range(8)] * 9]
    x265 = {"preset": "ultrafast", "x265-params": f"{X265}:open-gop=0:qp=27"}
    return [
        repeat_groups(encode_footage(name, size, noise, codec, options, clean_frames), groups)
        for name, noise, codec, options, clean_frames, groups in (
            ("denoised", 1, "libx264", X264 | {"crf": "28"}, render_walkers(size, [visit], 11), walker_groups),
            ("noisy", 2, "libx264", X264 | {"crf": "23"}, render_walkers(size, [visit], 11), walker_groups),
            ("noisy-h265", 2, "libx265", x265, render_walkers(size, [visit], 11), walker_groups),
            ("terrace", 1, "libx264", X264 | {"crf": "28"}, render_terrace(size), terrace_groups),
        )
    ]


def measure_speed():
    with Embedder() as embedder, closing(Detector()) as detector:
        detector.merges_requests()  # loads the network
        for path in (path for path in make_recordings() if path.stem in sys.argv[4:] or not sys.argv[4:]):
            decode_s, _ = measure_cpu_s(decode_every_frame, VideoFile(path))
            print(f"{path.stem}: decoding every frame takes {decode_s:.1f} CPU s")
            for label, thresholds in (("every group", None), ("default", ActivityThresholds())):
                job = IndexingJob(path, activity_thresholds=thresholds)
                cpu_s, result = measure_cpu_s(index_video, job, embedder, detector, TrackingConfig())
                spans = [(round(tracklet.start_s, 1), round(tracklet.end_s, 1)) for tracklet in result.tracklets]
                print(f"  {label}: {cpu_s:.1f} CPU s, {decode_s / cpu_s:.2f}x as fast; tracklets {spans}", flush=True)
            with tempfile.TemporaryDirectory() as directory:
                cpu_s = measure_command_cpu(MSLG, "reid", path, cwd=directory)[1]
            print(f"  mslg reid: {cpu_s:.1f} CPU s, {decode_s / cpu_s:.2f}x as fast", flush=True)


def list_brief_visits():
    """Return a pass for each height, contrast, duration and kind. Three empty groups come first, and two between."""
    rng, visits = np.random.default_rng(1), []
    for index, (height, opacity, frame_count, is_rigid) in enumerate(
        product((24, 40, 100), (1, 0.4), (15, 35), (False, True))
    ):
        first_frame = GROUP_FRAMES * (4 + 3 * index) + int(rng.integers(2, GROUP_FRAMES - frame_count))
        path_length = 0.8 * height * frame_count / FPS * rng.uniform(0.7, 1.5)
        gap_width = round(path_length + 0.45 * height if is_rigid else max(path_length - 0.45 * height, 0.6 * height))
        visits.append(Visit(first_frame, frame_count, height, *rng.integers([400, 250]), gap_width, opacity, is_rigid))
    return visits


def count_misses():
    visits = list_brief_visits()
    visit_groups = [visit.first_frame // GROUP_FRAMES for visit in visits]
    x265 = {"preset": "ultrafast", "x265-params": f"{X265}:qp=33"}
    with Embedder() as embedder, closing(Detector()) as detector:
        for name, noise, codec, options, has_clock in (
            ("crf28-noise1", 1, "libx264", X264 | {"crf": "28"}, False),
            ("crf28-noise1-clock", 1, "libx264", X264 | {"crf": "28"}, True),
            ("crf23-noise2", 2, "libx264", X264 | {"crf": "23"}, False),
            ("600k-noise2-clock", 2, "libx264", X264 | {"b": "600k", "maxrate": "600k", "bufsize": "600k"}, True),
            ("h265-noise1.5-clock", 1.5, "libx265", x265, True),
        ):
            clean_frames = render_walkers((360, 640), visits, visit_groups[-1] + 2, has_plain_floor=True)
            path = encode_footage(name, (360, 640), noise, codec, options, clean_frames, has_clock)
            frames = VideoFile(path).read_frames(activity_thresholds=ActivityThresholds())
            is_quiet = np.array([isinstance(frame, QuietFrame) for frame in frames])[::GROUP_FRAMES]
            skipped = [visit for visit, group in zip(visits, visit_groups, strict=True) if is_quiet[group]]
            print(
                f"{name}: {np.delete(is_quiet, visit_groups).mean():.0%} of the empty groups are skipped, "
                f"and {len(skipped)} of {len(visits)} passes",
                flush=True,
            )
            if skipped:
                result = index_video(IndexingJob(path, activity_thresholds=None), embedder, detector, TrackingConfig())
                found_groups = {tracklet.start_s * FPS // GROUP_FRAMES for tracklet in result.tracklets}
                print(f"  Decoding every group finds {len(found_groups.intersection(visit_groups))} passes")
                for visit in skipped:
                    print("  Lost:" if visit.first_frame // GROUP_FRAMES in found_groups else "  Not detected:", visit)


cache_directory.mkdir(parents=True, exist_ok=True)
{"speed": measure_speed, "misses": count_misses}[sys.argv[3]]()
