import re
from pathlib import Path

import numpy as np
import pytest

import mslg
from mslg.config import load_site
from mslg.runtime.results import writer
from mslg.runtime.video.metadata import find_site_camera
from mslg.training.config import DetectorTraining, EmbedderTraining, load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "mslg/assets").glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


@pytest.mark.slow
def test_python_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(read_code_blocks("python.md", "python")), namespace)
    assert namespace["rows"].shape == (2, 256)
    assert 1 in [person.identity for person in namespace["seen"]]


def test_training_example_loads_and_every_key_is_documented(tmp_path):
    (tmp_path / "run.toml").write_text(read_code_blocks("training.md", "toml")[0])
    assert load_config("mhn6-ide", tmp_path / "run.toml").model.orders == (1, 2, 3, 4)
    page = (ROOT / "docs/training.md").read_text() + (ROOT / "docs/detectors.md").read_text()
    for key, value in [*EmbedderTraining().model_dump().items(), *DetectorTraining().model_dump().items()]:
        for name in value if isinstance(value, dict) else [key]:
            assert f"{name}`" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            assert heading in [
                re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))
                for title in re.findall(r"(?m)^#+ (.*)", target.read_text())
            ]


def test_site_file_example_loads(tmp_path):
    (tmp_path / "site.toml").write_text(read_code_blocks("sites.md", "toml")[0])
    assert find_site_camera(load_site(tmp_path / "site.toml"), tmp_path / "nvr/ch01/a.mp4") == "door"


def test_custom_detector_format_and_result_writer_run(monday, tmp_path, monkeypatch):
    namespace = {}
    exec("\n".join(read_code_blocks("extending.md", "python")), namespace)
    detector_format, outputs = namespace["MY_FORMAT"], [np.array([[0.25, 0.125, 0.5, 0.25]]), np.array([[0.75]])]
    assert detector_format.decode_detections(
        outputs, detector_format.compute_input_layout((128, 128), (64, 64))
    ).to_rows().tolist() == [[16, 32, 32, 64, 0.75]]
    monkeypatch.setattr(writer, "FORMATS", (namespace["visits"],))
    mslg.reid(monday[0], tmp_path, detections=[monday[1]])
    assert (tmp_path / "visits.csv").read_text() == "identity,visits\n1,2\n2,1\n"


def test_paths_in_extending_page_exist():
    for name in re.findall(r"`([\w/]+/\w*(?:\.py)?)`", (ROOT / "docs/extending.md").read_text()):
        assert (ROOT / name).exists() or (ROOT / "mslg" / name).exists()
