import subprocess
import sys

import pytest

import mslg
from mslg.filesystem import remove_stale_scratch_files, replace_atomically

KILLED_EXPORT_SCRIPT = """
import os, sys, pathlib, mslg
os.fsync = pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)
with mslg.Gallery(sys.argv[1]) as gallery:
    gallery.export(sys.argv[2])
"""


def test_export_removes_scratch_images_of_killed_export(gallery_file, tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED_EXPORT_SCRIPT, gallery_file, tmp_path / "first"]).returncode == -9
    )
    assert list(tmp_path.glob(".*/**/*.jpg"))
    with mslg.Gallery(gallery_file) as gallery:
        gallery.export(tmp_path / "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["people.db", "second"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [".77.partial.a.annotated.mp4", ".1.partial.x7/content/a.annotated.mp4"])
def test_reid_removes_stale_scratch_files_from_output_directory(monday, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("pictures")
    (tmp_path / ".notes.partial.txt").write_text("mine")
    mslg.reid(monday[0], tmp_path, detections=[monday[1]])
    assert [path.name for path in tmp_path.glob(".*")] == [".notes.partial.txt"]


def test_scratch_files_in_use_are_not_removed(tmp_path):
    with replace_atomically(tmp_path / "a.txt") as scratch_path:
        scratch_path.write_text("whole")
        remove_stale_scratch_files(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "whole")]
