"""Optimisers and learning-rate schedules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from mslg.training.config import OptimiserConfig
from mslg.training.task import Layers


class RelativeMuon(Optimizer):
    """Muon (Jordan et al., 2024) with a step size relative to each weight's norm, which the step preserves.

    torch.optim.Muon does not accept convolution kernels, and its learning rate must suit each layer's pretrained scale.

    Args:
        weights: Parameters with at least two dimensions.
        step_fraction: The norm of an update, as a fraction of the weight's norm.
        dtype: The precision of the orthogonalisation.
    """

    def __init__(self, weights: Iterable[Tensor], step_fraction: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": step_fraction})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:  # some timm backbones hold layers that their feature map does not use
                    continue
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 0.1)
                nesterov = weight.grad.lerp(momentum, 0.9).movedim(1, -1)
                update = _orthogonalise(nesterov.flatten(1), self.dtype).view(nesterov.shape).movedim(-1, 1).float()
                norm = weight.norm()
                weight.addcmul_(update, -group["lr"] * norm / update.norm().clamp_min(1e-12))
                weight.mul_(norm / weight.norm().clamp_min(1e-12))


def _orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `matrix` after Newton-Schulz iterations that bring every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T, dtype).T.contiguous()
    x = (matrix / matrix.norm().clamp_min(1e-20)).to(dtype)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def make_optimisers(
    objective: nn.Module, layers: Layers, config: OptimiserConfig, dtype: torch.dtype
) -> list[Optimizer]:
    """Return SGD or AdamW, followed by Muon for the hidden weight matrices if `config.name` is "muon".

    This also freezes the layers that `config` excludes from training. Each parameter group stores its unscheduled
    learning rate as `peak_lr`. `dtype` is the run's autocast dtype.
    """
    if config.freeze_stem:
        layers.stem.requires_grad_(False)
    if layers.adversary and not config.adversary_rate:
        layers.adversary.requires_grad_(False)
    assigned: set[nn.Parameter] = set()

    def assign_parameters(*modules: nn.Module | None, min_ndim: int = 0) -> list[nn.Parameter]:
        parameters = [weight for module in modules if module is not None for weight in module.parameters()]
        parameters = [
            weight
            for weight in parameters
            if weight.requires_grad and weight.ndim >= min_ndim and weight not in assigned
        ]
        assigned.update(parameters)
        return parameters

    matrices = assign_parameters(*layers.hidden, min_ndim=2) if config.name == "muon" else []
    groups = [
        {"params": assign_parameters(*layers.backbone), "lr": config.backbone_rate},
        {"params": assign_parameters(layers.adversary), "lr": config.adversary_rate},
        {"params": assign_parameters(objective), "lr": config.rate},
    ]
    optimisers: list[Optimizer] = [
        SGD(groups, momentum=0.9, nesterov=True, weight_decay=config.weight_decay)
        if config.name == "sgd"
        else AdamW(groups, weight_decay=config.weight_decay)
    ]
    if matrices:
        optimisers.append(RelativeMuon(matrices, config.muon_step, dtype if dtype == torch.bfloat16 else torch.float32))
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["peak_lr"] = group["lr"]
    return optimisers


def compute_rate_factor(config: OptimiserConfig, step: int, step_count: int, steps_per_epoch: int) -> float:
    """Return the multiplier of the peak learning rates at the zero-based `step`."""
    if step < config.warm_up * step_count:
        return min((step + 1) / (config.warm_up * step_count), 1)
    if config.schedule == "linear":
        return (1 - step / step_count) / (1 - config.warm_up)
    return 0.1 ** (step // (steps_per_epoch * config.step_epochs))
