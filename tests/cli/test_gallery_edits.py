import json

import pytest
from typer.testing import CliRunner

from mslg import MslgError
from mslg.cli.gallery import app
from mslg.images import encode_jpeg
from tests.support.footage import get_person_crop

pytestmark = pytest.mark.slow


def run_command(gallery_file, *arguments):
    """Run a `mslg gallery` command in this process, and return its output."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--gallery", str(gallery_file)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_every_edit_is_listed_and_undone(gallery_file, tmp_path):
    original_listing = run_command(gallery_file, "list", "--json")
    (photo := tmp_path / "bob.jpg").write_bytes(encode_jpeg(get_person_crop(1)))
    assert "Person 2 was already in the gallery" in run_command(gallery_file, "enroll", "Robert", photo)
    assert "mslg gallery merge 4 2 --gallery" in run_command(gallery_file, "enroll", "Bob", photo, "--tag", "watch")
    run_command(gallery_file, "name", 2, "Robert")
    run_command(gallery_file, "tag", 4, "Staff")
    assert "Person 4 (Bob) [staff] [watch] (enrolled)\n" in run_command(gallery_file, "list")
    run_command(gallery_file, "untag", 4, "staff")
    assert "Robert, would be dropped" in run_command(gallery_file, "merge", 4, 2, "--dry-run")
    assert "Robert, is dropped" in run_command(gallery_file, "merge", 4, 2)
    with pytest.raises(MslgError, match="both in view"):
        run_command(gallery_file, "merge", 4, 3)
    run_command(gallery_file, "merge", 4, 3, "--force")
    last_tracklet = run_command(gallery_file, "list", "--tracklets").rpartition("tracklet ")[2].partition(":")[0]
    assert run_command(gallery_file, "split", 4, last_tracklet, "--tracklets") == "Moved to person 5.\n"

    edits = json.loads(run_command(gallery_file, "history", "--json"))["edits"]
    assert [edit["kind"] for edit in edits] == ["split", "merge", "merge", "untag", "tag", "name", *["enroll"] * 2]
    for edit in edits:
        assert edit["description"] in run_command(gallery_file, "undo", "--edit", edit["id"])
    assert run_command(gallery_file, "list", "--json") == original_listing


def test_enroll_creates_the_gallery(tmp_path):
    (photo := tmp_path / "bob.jpg").write_bytes(encode_jpeg(get_person_crop(1)))
    assert run_command(tmp_path / "new.db", "enroll", "Bob", photo) == "Enrolled Bob as person 1, from 1 photo.\n"
    assert json.loads(run_command(tmp_path / "new.db", "list", "--json"))["people"] == [
        {"identity": 1, "name": "Bob", "tags": [], "sightings": [], "enrolled": True}
    ]
