"""The training loop for both the embedder and the detector."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

from mslg.errors import MslgError
from mslg.filesystem import require_empty
from mslg.models.checkpoint import save_network
from mslg.models.deploy import run_eagerly
from mslg.progress import track_progress
from mslg.runtime.inference.bundle import CHECKPOINT, TRAINING_STATE
from mslg.training.config import DetectorTraining, TrainConfig
from mslg.training.detection.task import DetectorTask
from mslg.training.devices import Worker, join_process_group
from mslg.training.embedding.task import EmbedderTask
from mslg.training.loader import iterate_batches
from mslg.training.optimisers import compute_rate_factor, make_optimisers
from mslg.training.report import RunReport
from mslg.training.state import TrainingProgress, restore_state, save_state
from mslg.training.task import Task

log = logging.getLogger(__name__)
_LOG_INTERVAL_STEPS = 10
_SUMMARY_INTERVAL_S = 60  # drawing the curves takes longer than a small epoch


def train(datasets: Sequence[Path | str], out: Path | str, config: TrainConfig, resume: bool = False) -> Path:
    """Train a network, and return the path of its checkpoint.

    Args:
        datasets: Data sets of labelled crops. For the detector and the `adapt` preset, directories and videos.
        out: The run's output directory.
        config: The result of `load_config`.
        resume: Whether to continue the run in `out`.
    """
    out = Path(out)
    if not resume:
        require_empty(out, "Add --resume to continue that run, or choose another --out.")
    elif (out / CHECKPOINT).exists() and not (out / TRAINING_STATE).exists():
        raise MslgError(f"{out} has a model but no {TRAINING_STATE} to resume from. Fine-tune it with --init.")
    with join_process_group(config) as worker:
        is_resuming = (out / TRAINING_STATE).exists()
        # A barrier: no process writes to `out` until every process has checked its contents.
        worker.all_reduce(torch.zeros((), device=worker.device))
        torch.manual_seed(config.seed)
        sources = [Path(dataset) for dataset in datasets]
        task: Task
        if isinstance(config, DetectorTraining):
            task = DetectorTask(sources, config, out, is_resuming)
        else:
            task = EmbedderTask(sources, config, out, is_resuming)
        _Trainer(task, config.model_copy(update={"model": task.network.config}), worker, out).fit(sources)
        if isinstance(task, EmbedderTask) and worker.rank == 0:
            task.compare_with_initial_weights(out / CHECKPOINT)
    return out / CHECKPOINT


class _Trainer:
    def __init__(self, task: Task, config: TrainConfig, worker: Worker, output_directory: Path) -> None:
        self.task, self.config, self.worker, self.output_directory = task, config, worker, output_directory
        task.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.objective = task.objective.to(worker.device)
        self.optimisers = make_optimisers(self.objective, task.layers, config.optimiser, worker.dtype)
        self.objective.train()
        self.scaler = torch.amp.GradScaler(worker.device.type, enabled=worker.dtype == torch.float16)
        self.steps_per_epoch = math.ceil(task.batches_per_epoch / worker.world_size)
        self.step_count = min(config.epochs * self.steps_per_epoch, config.max_steps or 1 << 62)
        self._unchecked_losses: list[Tensor] = []
        self.progress = TrainingProgress(data=task.fingerprint)
        if (output_directory / TRAINING_STATE).exists():
            self.progress = restore_state(
                output_directory / TRAINING_STATE, self.objective, self.optimisers, config, task.fingerprint
            )
            if self.progress.scaler:
                self.scaler.load_state_dict(self.progress.scaler)
            log.info(f"Resuming at step {self.progress.step:,} of {self.step_count:,}.")
        # DistributedDataParallel synchronises the processes, so all have read the state before rank 0 overwrites it.
        self.parallel_objective = DistributedDataParallel(self.objective) if worker.world_size > 1 else self.objective

    def fit(self, sources: Sequence[Path]) -> None:
        """Train until the last step or until early stopping, saving the state periodically and after each epoch."""
        progress, is_main_process = self.progress, self.worker.rank == 0
        first_step, start_time = progress.step, time.monotonic()
        last_save_time = last_summary_time = start_time
        if is_main_process and not first_step:
            self._save_state()  # so that a checkpoint never exists without a state to resume from
        with ExitStack() as stack:
            update_progress = stack.enter_context(track_progress(f"Training on {self.worker.device}", self.step_count))
            if is_main_process:
                summary_writer = stack.enter_context(SummaryWriter(self.output_directory, purge_step=first_step + 1))
                report = RunReport(self.output_directory, self.task, self.config, sources, first_step)
                stack.callback(report.write_summary, self.step_count)  # after an error or an interrupt too
            batches = stack.enter_context(closing(iterate_batches(self.task, self.worker, first_step, self.step_count)))
            while progress.step < self.step_count and not 0 < self.config.patience <= progress.stale_epochs:
                loss_terms = self._run_step(next(batches))
                progress.step += 1
                update_progress(progress.step)
                is_epoch_end = progress.step % self.steps_per_epoch == 0 or progress.step == self.step_count
                is_logged = is_epoch_end or progress.step % _LOG_INTERVAL_STEPS == 0
                if self.worker.device.type == "cuda" and not is_logged:
                    continue  # reading a value would make the host wait for the GPU
                self._check_finite()
                metrics = {name: term.item() for name, term in loss_terms.items()}
                if is_epoch_end:
                    metrics |= self._end_epoch()
                if is_main_process and is_logged:
                    report.add_metrics(progress.step, progress.step / self.steps_per_epoch, metrics)
                    for name, value in metrics.items():
                        summary_writer.add_scalar(name, value, progress.step)
                if is_main_process and (is_epoch_end or time.monotonic() - last_save_time > self.config.save_every_s):
                    report.write_metrics()  # first, so that the metrics never end before the state
                    self._save_state()
                    last_save_time = time.monotonic()
                    if last_save_time - last_summary_time > _SUMMARY_INTERVAL_S:
                        report.write_summary(self.step_count)
                        last_summary_time = last_save_time
                    remaining_s = (
                        (last_save_time - start_time) / (progress.step - first_step) * (self.step_count - progress.step)
                    )
                    log.info(
                        f"Epoch {progress.step / self.steps_per_epoch:.1f}, "
                        f"step {progress.step:,}/{self.step_count:,}: "
                        + ", ".join(f"{name} {value:.2f}" for name, value in metrics.items())
                        + f"; ETA {timedelta(seconds=round(remaining_s))}"
                    )
        if progress.step < self.step_count:
            log.info(f"Stopped early: {self.task.score_name} has not improved for {progress.stale_epochs} epochs.")

    def _save_state(self) -> None:
        self.progress.scaler = self.scaler.state_dict()
        save_state(self.output_directory / TRAINING_STATE, self.objective, self.optimisers, self.config, self.progress)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.worker.device.type, self.worker.dtype, enabled=self.worker.dtype != torch.float32)

    def _run_step(self, batch: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """Update the weights, and return the loss terms as scalars that are still on the device."""
        with self._autocast():
            loss_terms = self.parallel_objective(*batch)
        loss = torch.stack(list(loss_terms.values())).sum()
        self.objective.zero_grad()
        self.scaler.scale(loss).backward()
        rate_factor = compute_rate_factor(
            self.config.optimiser, self.progress.step, self.step_count, self.steps_per_epoch
        )
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
            for group in optimiser.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.objective.parameters(), self.config.optimiser.clip_norm)
        # Under FP16 an overflowing gradient is routine, and the scaler skips that step.
        self._unchecked_losses.append((loss if self.scaler.is_enabled() else loss + gradient_norm).detach())
        for optimiser in self.optimisers:
            self.scaler.step(optimiser)
        self.scaler.update()
        return loss_terms

    def _check_finite(self) -> None:
        """Raise if any process had a non-finite loss since the last call. It precedes every save."""
        losses = self.worker.all_reduce(torch.stack(self._unchecked_losses))
        self._unchecked_losses.clear()
        if not (is_finite := np.isfinite(losses)).all():
            step = self.progress.step - len(losses) + is_finite.argmin() + 1
            raise MslgError(
                f"The loss is not finite at step {step}. Checkpoints in {self.output_directory} are from before that. "
                "Lower the learning rates, or set mixed_precision=false."
            )

    def _end_epoch(self) -> dict[str, float]:
        """Compute the validation score, and save the checkpoint unless early stopping is keeping a better one."""
        progress, is_main_process, metrics = self.progress, self.worker.rank == 0, {}
        if self.task.has_validation_set:
            score = metrics[self.task.score_name] = self.worker.broadcast(
                self._compute_validation_score() if is_main_process else 0.0
            )
            progress.stale_epochs = 0 if score >= progress.best_map else progress.stale_epochs + 1
            progress.best_map = max(score, progress.best_map)
        if is_main_process and not (self.config.patience and progress.stale_epochs):
            # These settings may hold local paths, which a distributed checkpoint must not disclose.
            settings_json = self.config.model_dump_json(exclude={"init", "teacher", "teachers", "unlabelled"})
            save_network(
                self.output_directory / CHECKPOINT, self.task.network, training=settings_json, step=str(progress.step)
            )
        return metrics

    def _compute_validation_score(self) -> float:
        self.task.network.eval()
        score = self.task.compute_validation_score(self._infer)
        self.task.network.train()
        return score

    def _infer(self, images: np.ndarray) -> np.ndarray:
        progress_bar = (
            track_progress("Scoring the held-out people", len(images))
            if len(images) > 1
            else nullcontext(lambda completed_count: None)
        )
        with self._autocast(), progress_bar as update_progress:
            outputs = run_eagerly(self.task.network, images, update_progress)
        if not np.isfinite(outputs).all():
            raise MslgError(
                f"The network's output is not finite. Checkpoints in {self.output_directory} are from before that."
            )
        return outputs
