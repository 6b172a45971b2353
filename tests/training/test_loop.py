import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mslg import Embedder, MslgError
from mslg.data.dataset import load_dataset
from mslg.evaluation.evaluator import evaluate
from mslg.models.checkpoint import load_network
from mslg.rerank import l2_normalize
from mslg.runtime.inference.checkpoint_header import read_header
from mslg.training.config import load_config
from mslg.training.embedding import batches
from mslg.training.embedding.objective import Objective
from mslg.training.loop import train
from tests.support import programs, tiny


def test_training_meets_minimum_map_and_writes_tensorboard_events(checkpoint, market):
    assert evaluate(market, checkpoint).mean_ap > 85
    assert list(checkpoint.parent.glob("events.out.tfevents.*"))


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", ["muon", "sgd"])
def test_resuming_after_sigkill_ends_with_identical_weights(market, tmp_path, optimiser):
    settings = ["save_every_s=0", f"optimiser.name={optimiser}"]
    uninterrupted = train([market], tmp_path / "whole", tiny.make_config(*settings, epochs=12))
    command = ["train", market, "--out", tmp_path / "cut", "--epochs", 12, *tiny.FLAGS]
    with programs.start_mslg(
        *command, *(f"--set={setting}" for setting in settings), stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if "step 3/" in line)
        process.kill()
    assert int(read_header(tmp_path / "cut/model.safetensors")["step"]) < 24
    resumed = train([market], tmp_path / "cut", tiny.make_config(*settings, epochs=12), resume=True)
    assert read_header(resumed)["weights_hash"] == read_header(uninterrupted)["weights_hash"]


def test_existing_run_rejects_overwrite_and_changed_settings(checkpoint, market):
    with pytest.raises(MslgError, match="--resume"):
        train([market], checkpoint.parent, tiny.make_config())
    with pytest.raises(MslgError, match="other loss"):
        train([market], checkpoint.parent, tiny.make_config("loss.sft=0"), resume=True)


@pytest.mark.slow
def test_non_finite_loss_stops_run_and_keeps_last_finite_checkpoint(market, tmp_path, monkeypatch):
    factors, forward = iter([1, 1, 1, float("nan")]), Objective.forward
    monkeypatch.setattr(Objective, "forward", lambda *args: {"loss": sum(forward(*args).values()) * next(factors)})
    with pytest.raises(MslgError, match="not finite at step 4"):
        train([market], tmp_path, tiny.make_config())
    assert read_header(tmp_path / "model.safetensors")["step"] == "2"
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values())


@pytest.mark.slow
def test_early_stopping_keeps_the_best_epoch(market, tmp_path, monkeypatch):
    scores = iter([50, 70, 60, 65])
    monkeypatch.setattr("mslg.training.loop._Trainer._compute_validation_score", lambda trainer: next(scores))
    assert read_header(train([market], tmp_path, tiny.make_config("patience=2")))["step"] == "4"


@pytest.mark.slow
def test_two_processes_share_each_epoch_under_torchrun(market, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [programs.MSLG, "train", market, "--out", tmp_path, "--epochs", "30", *tiny.FLAGS]
    subprocess.run([*launcher, "--nproc-per-node=2", "--no-python", *command], check=True, capture_output=True)
    assert read_header(tmp_path / "model.safetensors")["step"] == "30"
    assert evaluate(market, tmp_path).mean_ap > 85


def test_fine_tuning_starts_from_the_checkpoint(checkpoint, market, tmp_path):
    tuned = load_network(train([market], tmp_path, load_config("finetune", init=str(checkpoint), max_steps=1)))
    before, after = (network.back[0].conv1.weight for network in (load_network(checkpoint), tuned))
    assert not before.equal(after)
    torch.testing.assert_close(before, after, atol=1e-3, rtol=0)


def test_identities_of_multiple_datasets_are_distinct(market, tmp_path):
    data = batches.TrainingData([load_dataset(market)] * 2, [], tiny.make_config(), tmp_path)
    assert (data.identity_count, len(data.held_out)) == (16, 16)


@pytest.mark.slow
def test_a_student_learns_stored_embeddings(market, tmp_path):
    samples = load_dataset(market).train
    teacher = l2_normalize(np.array([np.random.default_rng(int(sample.person)).normal(size=32) for sample in samples]))
    np.savez(tmp_path / "teacher.npz", paths=[str(sample.path) for sample in samples[::-1]], embeddings=teacher[::-1])
    student = train(
        [market], tmp_path / "run", tiny.make_config("holdout=0", epochs=25, teacher=str(tmp_path / "teacher.npz"))
    )
    student_embeddings = Embedder(student).embed_files([sample.path for sample in samples])
    assert (student_embeddings * l2_normalize(teacher - teacher.mean(0))).sum(1).mean() > 0.7


def test_teacher_embeddings_are_cached_and_exclude_held_out_images(bundle, market, tmp_path, monkeypatch):
    config = tiny.make_config("model.embedding_size=8", teacher=str(bundle), max_steps=5)
    batches.TrainingData([load_dataset(market)], [], config, tmp_path)
    monkeypatch.delattr(Embedder, "embed")
    data = batches.TrainingData([load_dataset(market)], [], config, tmp_path)
    images, labels, targets = data.augment_batch(0, data.load_batch(0))
    assert (len(images), len(labels), targets.shape) == (20, 16, (20, 16))
    assert len(np.load(next(tmp_path.glob("teacher-*.npz")))["paths"]) == 32


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("epoch = 3", "epoch: Extra"),
        ("[loss]\nsft = -1", r"loss\.sft"),
        ("epochs =", "line 1"),
        ("[loss]\nscale = 0", "set loss.scale too"),
        ("batch_people = 1", "at least 2"),
        ('task = "Detector"', "task must be 'embedder' or 'detector'"),
    ],
)
def test_invalid_setting_error_names_the_cause(tmp_path, text, expected_message):
    (tmp_path / "run.toml").write_text(text + "\n")
    with pytest.raises(MslgError, match=expected_message):
        load_config("edge", tmp_path / "run.toml")


def test_overrides_take_priority_over_file_and_file_over_preset(tmp_path):
    (tmp_path / "run.toml").write_text("epochs = 3\nseed = 4\nloss.adversary = 5\n", "utf-8-sig")
    config = load_config("mhn6-pcb", tmp_path / "run.toml", ["seed=6", "model.gate=paper"], epochs=7)
    assert (config.epochs, config.seed, config.loss.adversary, config.loss.scale) == (7, 6, 5, 20)
    assert config.model.gate == "paper"
