import os
import shutil
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import mslg
from mslg.runtime.inference.backends.cuda import list_gpus
from mslg.runtime.inference.backends.interface import split_batch
from mslg.runtime.pipeline.models import ModelCache, ModelOptions
from tests.support import footage
from tests.support.footage import make_walk

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    """Mark as slow every test that runs on an annotated clip, trains the shared checkpoint or starts a browser."""
    for item in items:
        if item.get_closest_marker("clips") or {"checkpoint", "page"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not list_gpus():
        pytest.skip("nvidia-smi lists no GPU")
    if item.get_closest_marker("clips") and not os.environ.get("MSLG_CLIPS"):
        pytest.skip("MSLG_CLIPS is not set")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["MSLG_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # With both CPU libraries, the default backend must not depend on a benchmark result.
    if find_spec("openvino") and find_spec("onnxruntime"):
        from mslg.runtime.inference.backends.backend_benchmark import get_result_file

        get_result_file().write_text("1")


@pytest.fixture(scope="session")
def market(tmp_path_factory):
    from tests.support import tiny  # imports PyTorch

    return tiny.write_market(tmp_path_factory.mktemp("market"))


@pytest.fixture(scope="session")
def checkpoint(market, tmp_path_factory):
    from mslg.training.loop import train
    from tests.support import tiny

    return train([market], tmp_path_factory.mktemp("run"), tiny.make_config(epochs=20))


@pytest.fixture(scope="session")
def bundle(checkpoint, market, tmp_path_factory):
    from mslg.export.exporter import export

    directory = tmp_path_factory.mktemp("export") / "bundle"
    export(checkpoint, directory, data=market, max_batch=8, precisions=["fp32", "fp16"])
    return directory


@pytest.fixture(scope="session")
def monday(tmp_path_factory):
    """Return the (video, detections) paths of a scene in which person 0 crosses person 1, leaves and returns."""
    walks = [make_walk(0, 0, 4, 10, 400), make_walk(1, 0, 5, 420, 20, top=100), make_walk(0, 9, 12, 20, 300)]
    return footage.write_scene_video(tmp_path_factory.mktemp("videos") / "monday.mp4", walks, 12)


@pytest.fixture(scope="session")
def tuesday(monday):
    """Return the (video, detections) paths of a scene with person 1 from `monday` and a new person 2."""
    return footage.write_scene_video(
        monday[0].with_name("tuesday.mp4"), [make_walk(1, 0, 4, 10, 200), make_walk(2, 1, 4, 420, 300)], 4
    )


@pytest.fixture(scope="session")
def finished_gallery(monday, tuesday, tmp_path_factory):
    """Return the path of a gallery of `monday` and `tuesday`. It is shared, so tests must not modify it."""
    path = tmp_path_factory.mktemp("gallery") / "people.db"
    for video, detections in (monday, tuesday):
        mslg.reid(video, detections=[detections], gallery=path)
    return path


@pytest.fixture
def gallery_file(finished_gallery, tmp_path):
    """Return a writable copy of `finished_gallery`. Identities 1, 2 and 3 are the scenes' persons 0, 1 and 2."""
    return Path(shutil.copy(finished_gallery, tmp_path))


@pytest.fixture(scope="session")
def model_cache():
    with ModelCache() as cache:
        yield cache


@pytest.fixture
def simulated_site(tmp_path, model_cache):
    """Return a `SimulatedSite`: an empty gallery that is fed synthetic tracklets."""
    from tests.support.events import SimulatedSite

    site = SimulatedSite(tmp_path, model_cache, model_cache.get_models(ModelOptions()).embedder.weights_hash)
    yield site
    site.gallery.close()


@pytest.fixture
def recording_backend(monkeypatch):
    """Register a backend named "recording" that declares itself a GPU, and return the shapes of its calls.

    Like TensorRT, an instance accepts only one image size. Each call takes 2 ms more than ONNX Runtime does.
    """
    from mslg.runtime.inference.backends import onnx_runtime, registry

    shapes = []

    def open_backend(network, precision, device_index):
        cpu_backend = onnx_runtime.CpuBackend(network, precision)

        def run(batch):
            assert batch.shape[1:] == network.largest_input[1:]
            shapes.extend(chunk.shape for chunk in split_batch(batch, network.largest_input[0]))
            time.sleep(0.002)
            return cpu_backend.run(batch)

        return SimpleNamespace(run=run, close=cpu_backend.close)

    family = registry.Family(lambda: "a recording backend", open_backend, ("int8", "fp32"), uses_gpu=True)
    monkeypatch.setitem(registry.FAMILIES, "recording", lambda: family)
    return shapes


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other tests must not inherit
def chromium():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline_flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=executable, args=offline_flags)


@pytest.fixture
def page(chromium, request):
    """Yield a Chromium page, and fail the test on any JavaScript error or non-local request.

    An indirect parameter gives the options of its browser context.
    """
    with chromium.new_context(**getattr(request, "param", {})) as context:
        browser_page, errors = context.new_page(), []
        allowed_prefixes = ("file:", "data:", "blob:", "http://127.0.0.1:")
        context.set_default_timeout(20_000)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url))
        yield browser_page
    assert errors == []
