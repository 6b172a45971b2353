import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_example(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return run_example


def test_archive_example_reidentifies_returning_people(run_example, tmp_path):
    stdout = run_example("archive.py")
    assert len(re.findall(r"returned, on hall at 14:30:", stdout)) >= 8
    assert (tmp_path / "tuesday/report.html").is_file()


def test_zones_example_prints_entries_and_crossings(run_example):
    stdout = run_example("zones.py")
    assert re.search(r"2027-01-04T09:00:\S+ person \d entered signpost", stdout)
    assert re.search(r"\d crossed the road going left", stdout)


def test_custom_detector_example_merges_tracks_into_identities(run_example):
    identity_count, track_count = map(
        int, re.search(r"(\d+) people in (\d+) tracks", run_example("own_detector.py")).groups()
    )
    assert identity_count == 9
    assert identity_count < track_count


def test_supervision_example_joins_tracks_of_returning_people(run_example):
    counts = re.search(r"(\d+) people in (\d+) tracks", run_example("with_supervision.py")).groups()
    assert 9 <= int(counts[0]) <= 10 < int(counts[1])  # the sample has nine people


@pytest.mark.parametrize("name", ["with_supervision.py", "with_ultralytics.py"])
def test_integration_examples_are_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 25
