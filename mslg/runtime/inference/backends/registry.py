"""Backend selection. An explicitly requested backend either opens or raises an error; it has no fallback."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mslg.errors import MslgError, guard_import
from mslg.runtime.inference.backends import backend_benchmark, onnx_runtime, openvino, tensorrt
from mslg.runtime.inference.backends.interface import Backend, Network
from mslg.runtime.inference.bundle import NATIVE, Bundle

log = logging.getLogger(__name__)


class Family(NamedTuple):
    """The backends of one inference library, which differ in precision."""

    describe: Callable[[], str]  # describes the installed library, or raises MslgError with the remedy
    open: Callable[..., Backend]  # takes the network, a precision and, if `uses_gpu`, a device index
    precisions: tuple[str, ...]  # the default comes first
    has_dynamic_shape: bool = False  # whether one instance accepts every image size that its graph does
    uses_gpu: bool = False  # if so, the requests of different cameras are merged into batches


def import_pytorch_backend() -> ModuleType:
    """Import `mslg.models.backend` on first use, so that the runtime works without PyTorch."""
    with guard_import("train"):
        from mslg.models import backend
    return backend


FAMILIES: dict[str, Callable[[], Family]] = {  # in order of typical speed, fastest first
    "tensorrt": lambda: Family(
        tensorrt.describe_runtime, tensorrt.TensorRtBackend, ("fp16", "fp32", "int8-symmetric"), uses_gpu=True
    ),
    "cuda": lambda: Family(onnx_runtime.describe_cuda, onnx_runtime.CudaBackend, ("fp16", "fp32"), True, uses_gpu=True),
    "cpu": lambda: Family(onnx_runtime.describe_cpu, onnx_runtime.CpuBackend, ("int8", "fp32"), True),
    "openvino": lambda: Family(openvino.describe_runtime, openvino.OpenVinoBackend, (NATIVE, "int8", "fp32")),
    "torch": lambda: import_pytorch_backend().FAMILY,
}


class OpenedBackend(NamedTuple):
    backend: Backend
    name: str
    precision: str
    has_dynamic_shape: bool
    uses_gpu: bool


# A validator raises MslgError if the backend fails or its outputs are incorrect.
BackendValidator = Callable[[OpenedBackend], object]


class _PerProcessBackend:
    """Reopens a backend after a fork, since the child process does not inherit the parent's threads."""

    def __init__(self, create_backend: Callable[[], Backend]) -> None:
        self._create_backend = create_backend
        # A child keeps the parent's backend referenced, since freeing it would wait for the missing threads.
        self._backends_by_pid = {os.getpid(): create_backend()}

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        if (pid := os.getpid()) not in self._backends_by_pid:
            self._backends_by_pid[pid] = self._create_backend()
        return self._backends_by_pid[pid].run(batch)

    def close(self) -> None:
        if backend := self._backends_by_pid.get(os.getpid()):
            backend.close()


def list_backends(network: Network, family: str) -> dict[str, str]:
    """Map the name of each backend of `family` that can run `network`, such as cpu-int8, to its precision.

    Raise MslgError if the family's library is unavailable.
    """
    family_spec = FAMILIES[family]()
    family_spec.describe()
    if family == "torch":
        usable_precisions = family_spec.precisions if network.find_checkpoint() else ()
    else:
        usable_precisions = tuple(precision for precision in family_spec.precisions if precision in network.precisions)
    if isinstance(network, Bundle) and network.is_int8_slower:
        usable_precisions = tuple(sorted(usable_precisions, key=lambda precision: precision == "int8"))
    return {f"{family}-{precision.removesuffix('-symmetric')}": precision for precision in usable_precisions}


def iterate_default_order() -> Iterator[str]:
    """Yield the families, fastest first. The two CPU libraries are timed only if the caller gets that far."""
    for family in FAMILIES:
        if family == "cpu":
            yield from ("openvino", "cpu") if backend_benchmark.is_openvino_faster() else ("cpu", "openvino")
        elif family != "openvino":
            yield family


def open_backend(
    network: Network,
    backend_name: str | None,
    validate_backend: BackendValidator = lambda opened: None,
    device_index: int = 0,
) -> OpenedBackend:
    """Open and validate a backend for `network`.

    Args:
        network: The model to run.
        backend_name: A family, optionally with a precision, as in cpu-fp32. None or "auto" selects the fastest backend
            that opens and passes validation.
        validate_backend: Called with the opened backend. It raises MslgError to reject it.
        device_index: The GPU to run on. With any value but 0, no CPU backend is selected.
    """
    if backend_name not in (None, "auto"):
        return _open_named_backend(network, str(backend_name), validate_backend, device_index)
    unavailable_errors, last_error = {}, None
    for family in iterate_default_order():
        if family == "torch" and last_error:
            break  # PyTorch is for checkpoints; as a fallback it would mask the error and be ten times slower
        try:
            usable_backends = list_backends(network, family)
        except MslgError as error:
            unavailable_errors[family] = error
            continue
        if usable_backends and (not device_index or FAMILIES[family]().uses_gpu):
            if last_error:
                log.warning(f"{last_error} Falling back to {family}.")
            try:
                return _open_named_backend(network, family, validate_backend, device_index)
            except MslgError as error:
                last_error = error
    if device_index and not last_error:
        raise MslgError(f"device_index={device_index} requires a GPU backend, and none works here. Run `mslg doctor`.")
    required_family = "openvino" if NATIVE in network.precisions else "cpu" if network.precisions else "torch"
    raise last_error or MslgError(
        f"No available backend can run {network.name}. {unavailable_errors.get(required_family, '')}"
    )


def _open_named_backend(
    network: Network, backend_name: str, validate_backend: BackendValidator, device_index: int
) -> OpenedBackend:
    family = backend_name.partition("-")[0]
    if family not in FAMILIES:
        raise MslgError(
            f"Unknown backend {backend_name!r}. Choose from {', '.join(FAMILIES)}, "
            "optionally with a precision, as in cpu-fp32."
        )
    try:
        precisions_by_name = list_backends(network, family)
    except MslgError as error:
        raise MslgError(f"The {backend_name} backend is not available: {error}") from error
    name = next(iter(precisions_by_name), "") if backend_name == family else backend_name
    if name not in precisions_by_name:
        remedy = f"Use {' or '.join(precisions_by_name)}" if precisions_by_name else "Choose another backend"
        raise MslgError(
            f"{network.name} cannot run on {backend_name}. {remedy}, or make that graph with `mslg export`."
        )
    family_spec = FAMILIES[family]()
    if device_index and not family_spec.uses_gpu:
        raise MslgError(f"device_index={device_index} requires a GPU backend, but {name} runs on the CPU.")
    device_arguments = [device_index] if family_spec.uses_gpu else []
    opened = OpenedBackend(
        _PerProcessBackend(partial(family_spec.open, network, precisions_by_name[name], *device_arguments)),
        name,
        precisions_by_name[name],
        family_spec.has_dynamic_shape,
        family_spec.uses_gpu,
    )
    try:
        validate_backend(opened)
    except MslgError:
        with suppress(MslgError):  # closing also fails after a GPU error
            opened.backend.close()
        raise
    return opened
