"""Time the commands that need no gallery, and the Python calls, on small and large inputs.

    python -m benchmarks command_times CLIPS_DIRECTORY DATASET_DIRECTORY CACHE_DIRECTORY [PATTERN]

PATTERN is a regular expression that selects rows by name. The cache directory keeps the inputs that are made from
pets09. Run it twice if the cache of compiled models is empty.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np
from commands import MSLG, measure_command_cpu

from harness.video import write_video

clips_directory, dataset_directory, cache_directory = (Path(argument).absolute() for argument in sys.argv[1:4])
name_pattern = re.compile("".join(sys.argv[4:]))
PETS, PETS_FPS = clips_directory / "pets09.mp4", 7
PHOTO = Path(__file__).parent.parent.absolute() / "docs/report.jpg"


def read_pets(frame_count, size=None):
    from mslg.runtime.video.reader import VideoFile

    return (frame.rgb(size) for frame in islice(VideoFile(PETS).read_frames(), frame_count))


def make_inputs():
    """Write 40 consecutive files of 1 s, 5 s of 4K, and a directory of 140 frames."""
    from mslg.images import encode_jpeg

    (cache_directory / "recorder").mkdir(parents=True)
    (cache_directory / "frames").mkdir()
    for second, frames in enumerate(batched(read_pets(40 * PETS_FPS), PETS_FPS)):
        write_video(cache_directory / f"recorder/door_20270104_0900{second:02}.mp4", frames, fps=PETS_FPS)
    options = {"bf": "0", "preset": "ultrafast", "coder": "1"}
    write_video(cache_directory / "4k.mp4", read_pets(5 * PETS_FPS, (2160, 3840)), fps=PETS_FPS, options=options)
    for index, frame in enumerate(read_pets(20 * PETS_FPS)):
        (cache_directory / f"frames/{index + 1:06}.jpg").write_bytes(encode_jpeg(frame))


def time_commands():
    truth, tud = f"--truth={clips_directory / 'pets09.gt.txt'}", clips_directory / "tud-stadtmitte"
    commands = {
        "--help": ["--help"],
        "doctor": ["doctor"],
        "doctor --verify": ["doctor", "--verify"],
        "reid --sample": ["reid", "--sample"],
        "reid --sample --query": ["reid", "--sample", f"--query={PHOTO}"],
        "reid --sample --annotate": ["reid", "--sample", "--annotate"],
        "reid, pets09": ["reid", PETS],
        "reid --detections, pets09": ["reid", PETS, f"--detections={clips_directory / 'pets09.det.txt'}"],
        "reid --annotate, pets09": ["reid", PETS, "--annotate"],
        "reid, 40 files": ["reid", cache_directory / "recorder"],
        "reid, 4K": ["reid", cache_directory / "4k.mp4"],
        "reid, 140 JPEG frames": ["reid", cache_directory / "frames", f"--fps={PETS_FPS}"],
        "evaluate, tracks": ["evaluate", clips_directory / "pets09.gt.txt", truth],
        "evaluate, detector": ["evaluate", f"{tud}.mp4", f"--truth={tud}.gt.txt"],
        "evaluate, data set": ["evaluate", dataset_directory],
        "bench": ["bench"],
        "bench VIDEO": ["bench", f"{tud}.mp4"],
        "export, embedder": ["export", "bundled", "--out=bundle"],
        "export, detector": ["export", "bundled-detector", "--out=bundle"],
        "export --for boxmot": ["export", "bundled", "--out=bundle", "--for=boxmot"],
    }
    for name in filter(name_pattern.search, commands):
        with tempfile.TemporaryDirectory() as directory:
            seconds, cpu_s, megabytes = measure_command_cpu(MSLG, *commands[name], cwd=directory)
        print(f"{name:44}{seconds:9.2f} s {cpu_s:9.2f} CPU s {megabytes:6.0f} MB", flush=True)


def time_call(name, function, call_count=1):
    """Call `function` with each index up to `call_count`, and print the mean time, if the pattern selects `name`."""
    if not name_pattern.search(name):
        return
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    for index in range(call_count):
        function(index)
    milliseconds = 1000 * np.array([time.perf_counter() - start_s, time.process_time() - start_cpu_s]) / call_count
    print(f"{name:44}{milliseconds[0]:9.1f} ms {milliseconds[1]:8.1f} CPU ms", flush=True)


def time_calls():
    import mslg
    from mslg.runtime.pipeline.sample import load_sample_crops

    frames, crops = list(read_pets(100)), list(islice(cycle(load_sample_crops()), 1000))
    large_frames = list(read_pets(30, (1080, 1920)))
    rows = np.loadtxt(clips_directory / "pets09.det.txt", delimiter=",")
    rows[:, 4:6] += rows[:, 2:4]
    boxes = [rows[rows[:, 0] == index + 1, 2:7] for index in range(len(frames))]
    time_call("mslg.read_image", lambda _: mslg.read_image(PHOTO), 10)
    time_call("mslg.Embedder()", lambda _: mslg.Embedder().close())
    with mslg.Embedder() as embedder:
        time_call("mslg.Embedder.embed, 1 crop", lambda _: embedder.embed(crops[:1]), 100)
        time_call("mslg.Embedder.embed, 1,000 crops", lambda _: embedder.embed(crops))
        time_call("mslg.Embedder.embed_boxes", lambda index: embedder.embed_boxes(frames[index], boxes[index]), 100)
    with mslg.ModelCache() as cache:
        mslg.reid(mslg.SAMPLE_VIDEO, model_cache=cache)
        time_call("mslg.reid, sample, cached models", lambda _: mslg.reid(mslg.SAMPLE_VIDEO, model_cache=cache))
        time_call("mslg.Tracker(), cached models", lambda _: mslg.Tracker(model_cache=cache).close())
        for name, arguments in {
            "mslg.Tracker.update": [(frame, None) for frame in frames],
            "mslg.Tracker.update, 1080p": [(frame, None) for frame in large_frames],
            "mslg.Tracker.update, with boxes": list(zip(frames, boxes, strict=True)),
        }.items():
            with mslg.Tracker(model_cache=cache) as tracker:

                def update_tracker(index, tracker=tracker, arguments=arguments):
                    tracker.update(arguments[index][0], index / PETS_FPS, arguments[index][1])

                time_call(name, update_tracker, len(arguments))


if not cache_directory.exists():
    # A command's peak memory starts at this process's, so nothing large runs here before the commands.
    (builder := multiprocessing.get_context("fork").Process(target=make_inputs)).start()
    builder.join()
time_commands()
if not sys.argv[4:] or "mslg" in name_pattern.pattern:
    time_calls()
