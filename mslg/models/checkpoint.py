"""Checkpoints: safetensors with the configuration and a checksum in the metadata. Nothing here loads a pickle."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save
from torch import Tensor

from mslg.errors import MslgError
from mslg.filesystem import write_atomically
from mslg.models.config import DetectorConfig, ModelConfig
from mslg.models.detector import PersonDetector
from mslg.models.mhn import MixedOrderNetwork
from mslg.runtime.inference.checkpoint_header import CHECKPOINT_FORMAT, read_header

AnyNetwork = MixedOrderNetwork | PersonDetector


def _compute_weights_hash(tensors: Mapping[str, Tensor], config_json: str) -> str:
    digest = hashlib.sha256(config_json.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], config: ModelConfig | DetectorConfig, **metadata: str
) -> None:
    write_atomically(path, serialise_tensors(tensors, config, **metadata)[0])


def serialise_tensors(
    tensors: Mapping[str, Tensor], config: ModelConfig | DetectorConfig, **metadata: str
) -> tuple[bytes, str]:
    """Return a safetensors file with `config`, a checksum and `metadata` in its header, and that checksum."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    config_json = config.model_dump_json()
    header = {
        "mslg_format": str(CHECKPOINT_FORMAT),
        "model": config_json,
        "weights_hash": _compute_weights_hash(cpu_tensors, config_json),
    }
    return save(cpu_tensors, header | {"kind": config.kind} | metadata), header["weights_hash"]


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a checkpoint's tensors and header, after verifying its checksum."""
    header = read_header(path)
    tensors = load_file(path)
    if _compute_weights_hash(tensors, header.get("model", "")) != header.get("weights_hash"):
        raise MslgError(f"{path}: damaged (its checksum does not match). Restore it from a copy.")
    return tensors, header


def save_network(path: Path, network: AnyNetwork, **metadata: str) -> None:
    write_tensors(path, network.state_dict(), network.config, **metadata)


def load_embedder(path: Path) -> MixedOrderNetwork:
    if not isinstance(network := load_network(path), MixedOrderNetwork):
        raise MslgError(f"{path} is a detector, where an embedder is needed.")
    return network


def load_network(path: Path) -> AnyNetwork:
    """Return the checkpoint's network in eval mode. Its tensors must match the network's state dict exactly."""
    tensors, header = read_tensors(path)
    network: AnyNetwork
    try:
        if header["kind"] == DetectorConfig.kind:
            network = PersonDetector(DetectorConfig.model_validate_json(header["model"]))
        else:
            network = MixedOrderNetwork(ModelConfig.model_validate_json(header["model"]))
        network.load_state_dict(tensors)
    except (ValidationError, RuntimeError) as error:
        raise MslgError(
            f"{path}: does not contain exactly one network's weights. Use a run's model.safetensors."
        ) from error
    return network.to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
