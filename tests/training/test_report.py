import csv
import json

import pytest

from mslg import MslgError
from mslg.evaluation.evaluator import evaluate
from mslg.images import read_image
from mslg.runtime.inference.checkpoint_header import read_header
from mslg.training.config import load_config
from mslg.training.loop import _Trainer, train
from mslg.training.reproduction import reproduce_table
from tests.support import programs, tiny


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_run_directory_has_settings_metrics_curves_and_card(checkpoint, market):
    directory = checkpoint.parent
    assert load_config(file=directory / "settings.toml") == tiny.make_config(epochs=20)
    rows = read_rows(directory / "metrics.csv")
    assert list(rows[0]) == ["step", "epoch", "identity", "sft", "adversary", "triplet", "held-out mAP"]
    assert [int(row["step"]) for row in rows] == list(range(2, 41, 2))
    assert float(rows[-1]["identity"]) < float(rows[0]["identity"])
    assert read_image(directory / "curves.png").std() > 0
    card = (directory / "MODEL_CARD.md").read_text()
    assert f"| Validation, held-out mAP | {float(rows[-1]['held-out mAP']):.1f}% |" in card
    assert "32 images of 8 people" in card
    assert read_header(checkpoint)["weights_hash"] in card
    assert str(market.parent) not in card


@pytest.mark.slow
def test_resumed_run_has_the_metrics_of_an_uninterrupted_run(market, tmp_path, monkeypatch):
    config, save_state = tiny.make_config(epochs=3), _Trainer._save_state
    train([market], tmp_path / "whole", config)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # after step 4's metrics, before its state
        patch.setattr(_Trainer, "_save_state", lambda trainer: 1 / (trainer.progress.step - 4) and save_state(trainer))
        train([market], tmp_path / "cut", config)
    assert "| Saved at step | 4 of 6 |" in (tmp_path / "cut/MODEL_CARD.md").read_text()
    train([market], tmp_path / "cut", config, resume=True)
    assert read_rows(tmp_path / "cut/metrics.csv") == read_rows(tmp_path / "whole/metrics.csv")


@pytest.mark.slow
def test_reproduce_prints_measured_scores_beside_published_ones(market, tmp_path):
    options = "--row", "mslg", "--row", "mhn6-ide", "--set", "epochs=1", *tiny.FLAGS
    process = programs.run_mslg("reproduce", market, "--out", tmp_path, *options, "--json")
    table = json.loads(process.stdout)
    assert [(row["published_rank1"], row["published_mAP"]) for row in table] == [(90, 71), (93.6, 83.6)]
    assert [row["mAP"] for row in table] == [
        evaluate(market, tmp_path / row["model"]).as_dict()["mAP"] for row in table
    ]
    assert [load_config(file=tmp_path / row["model"] / "settings.toml").loss.sft for row in table] == [1, 0]
    assert "not comparable" in process.stderr
    assert [row["comparable"] for row in read_rows(tmp_path / "table.csv")] == ["False"] * 2
    with pytest.raises(MslgError, match="--resume"):
        reproduce_table(market, tmp_path)
    assert reproduce_table(market, tmp_path, ["mslg", "mhn6-ide"], ["epochs=1", *tiny.SETTINGS], resume=True) == table


def test_unknown_row_error_lists_the_rows(tmp_path):
    with pytest.raises(MslgError, match=r"no row 'mhn'.*mhn6-pcb"):
        reproduce_table(tmp_path, tmp_path, ["mhn"])
