"""The training state that `--resume` restores, stored in one atomically written file."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel
from torch import nn
from torch.optim import Optimizer

from mslg.errors import MslgError
from mslg.models.checkpoint import read_tensors, write_tensors
from mslg.training.config import TrainConfig

# The data fingerprint covers the effect of teacher_tiles and annotations, which older states do not record.
_SETTINGS_MUTABLE_ON_RESUME = {
    "epochs",
    "max_steps",
    "patience",
    "device",
    "save_every_s",
    "teacher_tiles",
    "annotations",
}


class TrainingProgress(BaseModel):
    """The counters of a run. The field names are JSON keys in the state file."""

    data: str  # the training data's fingerprint
    step: int = 0
    best_map: float = -1  # the best validation score
    stale_epochs: int = 0  # consecutive epochs that scored below best_map
    scaler: dict[str, int | float] = {}


def save_state(
    path: Path, objective: nn.Module, optimisers: Sequence[Optimizer], config: TrainConfig, progress: TrainingProgress
) -> None:
    tensors = dict(objective.state_dict())
    for optimiser_index, optimiser in enumerate(optimisers):
        for weight_index, slots in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{optimiser_index}/{weight_index}/{slot}": value for slot, value in slots.items()}
    write_tensors(path, tensors, config.model, training=config.model_dump_json(), position=progress.model_dump_json())


def restore_state(
    path: Path, objective: nn.Module, optimisers: Sequence[Optimizer], config: TrainConfig, data_fingerprint: str
) -> TrainingProgress:
    """Load the saved state into `objective` and `optimisers`, and return the run's progress.

    Raises MslgError if the state was saved with another task, other settings or another `data_fingerprint`.
    """
    tensors, header = read_tensors(path)
    progress = TrainingProgress.model_validate_json(header["position"])
    if header["kind"] != config.task:
        raise MslgError(f"{path} is from a run that trains the {header['kind']}. Choose another --out.")
    saved_config = config.model_validate_json(header["training"])
    changed_keys = [
        key for key, value in config if key not in _SETTINGS_MUTABLE_ON_RESUME and value != getattr(saved_config, key)
    ]
    if changed_keys or progress.data != data_fingerprint:
        raise MslgError(
            f"{path} is from a run with other {', '.join(changed_keys) or 'data'}. "
            "Resume with the same command, or choose another --out."
        )
    for optimiser_index, optimiser in enumerate(optimisers):
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        state = optimiser.state_dict()
        for name in [name for name in tensors if name.startswith(f"optimiser/{optimiser_index}/")]:
            _, _, weight_index, slot = name.split("/")
            value, weight = tensors.pop(name), weights[int(weight_index)]
            # Summation order depends on the memory layout, so restore the layout too.
            restored_value = weight.detach().clone().copy_(value) if value.shape == weight.shape else value
            state["state"].setdefault(int(weight_index), {})[slot] = restored_value
        optimiser.load_state_dict(state)
    objective.load_state_dict(tensors)
    return progress
