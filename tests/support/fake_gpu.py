"""A fake GPU in host memory, autospecced from the real cuda.bindings and TensorRT-RTX classes.

Work runs only when its stream is synchronised, so reading a result early or reusing a busy buffer gives wrong values.
"""

import ctypes
import itertools
import threading
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import runtime as cuda_runtime

from mslg.runtime.inference.backends.onnx_runtime import create_session
from mslg.runtime.inference.bundle import Bundle


def view_memory(address, shape, dtype):
    """Return a writable array that aliases the host memory at `address`."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_byte * size).from_address(address), dtype).reshape(shape)


class FakeCuda:
    """A fake `cuda.bindings.runtime` that records calls and live resources.

    Calls to the function named by `failing_function` return `failure_status`.
    """

    cudaError_t, cudaMemcpyKind, cudaDeviceAttr = (
        cuda_runtime.cudaError_t,
        cuda_runtime.cudaMemcpyKind,
        cuda_runtime.cudaDeviceAttr,
    )
    cudaStreamCaptureMode, cudaStreamNonBlocking = (
        cuda_runtime.cudaStreamCaptureMode,
        cuda_runtime.cudaStreamNonBlocking,
    )

    CUDART_VERSION = 13000

    def __init__(self):
        self.device_name, self.failure_status = b"RTX 4060", cuda_runtime.cudaError_t.cudaErrorMemoryAllocation
        self.resources, self.captures, self.calls, self.failing_function, self.minor_version = {}, {}, [], None, 9
        self._thread_state = threading.local()
        self._handles = itertools.count(1)

    def __getattr__(self, name):
        def call_function(*arguments):
            self.calls.append(name)
            if name == self.failing_function:
                return self.failure_status, None
            return cuda_runtime.cudaError_t.cudaSuccess, self._get_implementation(name)(*arguments)

        self.__dict__[name] = create_autospec(getattr(cuda_runtime, name), side_effect=call_function)
        return self.__dict__[name]

    def _get_implementation(self, name):
        return {
            "cudaGetDeviceCount": lambda: 2,
            "cudaGetDevice": lambda: self._thread_state.__dict__.get("device", 0),
            "cudaGetLastError": lambda: None,
            "cudaGetDeviceProperties": lambda device: SimpleNamespace(name=self.device_name),
            "cudaSetDevice": lambda device: setattr(self._thread_state, "device", device),
            "cudaDeviceGetAttribute": lambda attribute, device: 8 if "Major" in attribute.name else self.minor_version,
            "cudaMalloc": lambda size: self._allocate_memory("device", size),
            "cudaMallocHost": lambda size: self._allocate_memory("pinned", size),
            "cudaFree": lambda address: self._release_resource("device", address),
            "cudaFreeHost": lambda address: self._release_resource("pinned", address),
            "cudaStreamCreateWithFlags": lambda flags: self._create_resource("stream", []),
            "cudaStreamDestroy": lambda stream: self._release_resource("stream", stream),
            "cudaStreamSynchronize": self._synchronise_stream,
            "cudaMemcpyAsync": self._enqueue_copy,
            "cudaStreamBeginCapture": lambda stream, mode: self.captures.update({stream: []}),
            "cudaStreamEndCapture": lambda stream: self._create_resource("graph", self.captures.pop(stream)),
            "cudaGraphInstantiate": lambda graph, flags: self._create_resource("executable", self.resources[graph][1]),
            "cudaGraphLaunch": lambda executable, stream: self.resources[stream][1].extend(
                self.resources[executable][1]
            ),
            "cudaGraphDestroy": lambda graph: self._release_resource("graph", graph),
            "cudaGraphExecDestroy": lambda executable: self._release_resource("executable", executable),
        }[name]

    def _create_resource(self, kind, content, handle=None):
        handle = handle or next(self._handles)
        self.resources[handle] = kind, content
        return handle

    def _allocate_memory(self, kind, size):
        memory = np.full(size, 255, np.uint8)
        return self._create_resource(kind, memory, memory.ctypes.data)

    def _release_resource(self, kind, handle):
        assert self.resources.pop(handle)[0] == kind

    def _enqueue_copy(self, target, source, size, direction, stream):
        expected_kinds = ("device", "pinned") if direction.name.endswith("ToDevice") else ("pinned", "device")
        assert (self.resources[target][0], self.resources[source][0]) == expected_kinds
        assert size <= min(len(self.resources[target][1]), len(self.resources[source][1]))
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def _synchronise_stream(self, stream):
        assert stream not in self.captures
        while queue := self.resources[stream][1]:
            queue.pop(0)()

    def enqueue(self, stream, work):
        self.captures.get(stream, self.resources[stream][1]).append(work)


def make_fake_engine(cuda, bundle_directory, gain=1):
    """Return a mock engine that runs the bundle's FP32 graph and multiplies its output by `gain`.

    It lists its output tensor before its input, as a real engine may.
    """
    bundle = Bundle(bundle_directory)
    run_session = create_session(bundle.read_graph("fp32")).run
    engine = create_autospec(trt.ICudaEngine, instance=True, spec_set=True)
    engine.configure_mock(num_io_tensors=2, device_memory_size_v2=4096)
    engine.get_tensor_name.side_effect = ["descriptors", "images"].__getitem__
    engine.get_tensor_mode.side_effect = {"images": trt.TensorIOMode.INPUT, "descriptors": trt.TensorIOMode.OUTPUT}.get
    engine.get_tensor_dtype.side_effect = {"images": trt.DataType.UINT8, "descriptors": trt.DataType.FLOAT}.get

    runtime_config = engine.create_runtime_config.return_value = create_autospec(
        trt.IRuntimeConfig, instance=True, spec_set=True
    )
    kernel_cache = runtime_config.create_runtime_cache.return_value = create_autospec(
        trt.IRuntimeCache, instance=True, spec_set=True
    )
    kernel_cache.serialize.return_value = b"kernels"

    def create_context(strategy):
        context, shapes, addresses = create_autospec(trt.IExecutionContext, instance=True, spec_set=True), {}, {}

        def set_input_shape(name, shape):
            shapes.update({name: shape, "descriptors": (shape[0], bundle.manifest.descriptor_size)})
            return shape[0] <= bundle.manifest.max_batch

        def compute_embeddings():
            images = view_memory(addresses["images"], shapes["images"], np.uint8)
            view_memory(addresses["descriptors"], shapes["descriptors"], np.float32)[:] = (
                gain * run_session(None, {"images": images})[0]
            )

        def execute(stream):
            assert context.set_device_memory.called
            assert stream not in cuda.captures or context.execute_async_v3.call_count > 1, "captured before a first run"
            cuda.enqueue(stream, compute_embeddings)
            return True

        context.set_input_shape.side_effect = set_input_shape
        context.get_tensor_shape.side_effect = shapes.get
        context.set_tensor_address.side_effect = lambda name, address: addresses.update({name: address}) or True
        context.execute_async_v3.side_effect = execute
        return context

    engine.create_execution_context.side_effect = create_context
    return engine
