import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from mslg import Embedder, MslgError
from mslg.export.exporter import export
from mslg.runtime.inference.backends import cuda, engines


@pytest.fixture
def tensorrt(monkeypatch):
    """Install a TensorRT 8.6 module that has only a version, on a machine with a GPU."""
    module = ModuleType("tensorrt")
    module.__spec__, module.__version__ = ModuleSpec("tensorrt", None), "8.6.1.post1"
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setattr(cuda, "get_architecture", lambda: "sm86")
    return module


def test_old_tensorrt_error_names_minimum_version(tensorrt, tmp_path, caplog):
    message = "tensorrt 8.6.1.post1 is too old: mslg needs 10.13 or later"
    with pytest.raises(MslgError, match=message):
        Embedder(backend="tensorrt")
    with pytest.raises(MslgError, match=message):
        export("bundled", tmp_path / "bundle", trt=True)
    assert Embedder().backend == "cpu-int8"
    assert message in caplog.text


def test_versions_are_compared_numerically(tensorrt):
    for tensorrt.__version__ in ("10.13.0.35", "11.0"):
        engines.require_supported_version(tensorrt)
    tensorrt.__version__ = "10.9.0"
    with pytest.raises(MslgError, match="too old"):
        engines.require_supported_version(tensorrt)
