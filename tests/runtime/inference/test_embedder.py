import json
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mslg import Embedder, MslgError, read_image
from mslg.runtime.inference.backends.registry import FAMILIES
from mslg.runtime.inference.bundle import BUNDLED, compute_min_cosine
from mslg.runtime.pipeline.sample import load_sample_crops
from tests.support.footage import get_person_crop

get_embedder = cache(lambda: Embedder(backend="cpu"))


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(1, 700), st.integers(1, 400)), max_size=20))
def test_embeddings_are_normalized_and_independent_of_batch(sizes):
    crops = [np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    embeddings = get_embedder().embed(crops)
    assert (embeddings.shape, embeddings.dtype) == ((len(crops), 256), np.float32)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(get_embedder().embed(crops[-1:]), embeddings[-1:], atol=1e-6)


@pytest.mark.slow
def test_bundled_model_agrees_across_backends_and_meets_size_limit():
    crops = load_sample_crops()[::8]
    expected = Embedder(backend="torch-fp32").embed(crops)
    assert compute_min_cosine(Embedder(backend="cpu-fp32").embed(crops), expected) > 0.99999
    assert compute_min_cosine(get_embedder().embed(crops), expected) > 0.98
    assert sum(file.stat().st_size for file in BUNDLED["embedder"].iterdir()) <= 15_000_000


def test_int8_weights_cannot_saturate_a_cpu_without_vnni():
    import onnx

    tensors = [
        tensor
        for tensor in onnx.load(BUNDLED["embedder"] / "int8.onnx").graph.initializer
        if tensor.data_type == tensor.INT8
    ]
    assert 2 * 255 * max(np.abs(onnx.numpy_helper.to_array(tensor).astype(int)).max() for tensor in tensors) in range(
        1, 2**15
    )


@pytest.mark.parametrize("crop", [np.zeros((8, 4, 3)), np.zeros((8, 4), np.uint8), np.zeros((0, 4, 3), np.uint8), "a"])
def test_invalid_crop_error_reports_index(crop):
    with pytest.raises(MslgError, match="Crop 1"):
        get_embedder().embed([get_person_crop(0), crop])


@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_unavailable_backend_raises_without_fallback(backend):
    try:
        FAMILIES[backend]().describe()
    except MslgError:
        with pytest.raises(MslgError, match=f"{backend} backend is not available"):
            Embedder(backend=backend)
    else:
        assert Embedder(backend=backend).backend.startswith(backend)


def test_checkpoint_runs_only_on_torch(checkpoint):
    assert Embedder(checkpoint).backend.startswith("torch")
    with pytest.raises(MslgError, match="mslg export"):
        Embedder(checkpoint, "cpu")


@pytest.mark.parametrize(
    ("manifest", "cause"), [("{", "damaged"), ("[]", "damaged"), (json.dumps({"format": 2}), "newer")]
)
def test_invalid_manifest_error_reports_cause(bundle, tmp_path, manifest, cause):
    (shutil.copytree(bundle, tmp_path / "copy") / "manifest.json").write_text(manifest)
    with pytest.raises(MslgError, match=cause):
        Embedder(tmp_path / "copy")


@pytest.mark.slow
def test_runtime_does_not_import_torch_and_disables_telemetry():
    program = (
        "import os, sys, mslg, mslg.evaluation.evaluator; mslg.reid, mslg.Gallery, mslg.Tracker; "
        "mslg.Embedder(backend='cpu'); print('torch' in sys.modules, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, env={}) == "False 1\n"


def test_read_image_handles_exif_rotation_alpha_cmyk_and_16_bit(tmp_path):
    import cv2

    image, exif = Image.fromarray(get_person_crop(0)), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "exif.jpg", exif=exif, quality=98)
    image.convert("RGBA").save(tmp_path / "alpha é%d.png")
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    cv2.imwrite(str(tmp_path / "deep.png"), get_person_crop(0)[..., ::-1].astype(np.uint16) * 257)
    cv2.imwrite(str(tmp_path / "deep.tif"), get_person_crop(0)[..., ::-1].astype(np.uint16) * 257)
    for file in tmp_path.iterdir():
        assert np.abs(read_image(file).astype(int) - get_person_crop(0)).mean() < 3, file.name


def test_pil_images_and_boxes_give_the_arrays_embeddings():
    crop = get_person_crop(0)
    rotated = Image.fromarray(crop).transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[0x0112] = 6  # the orientation tag
    frame = np.pad(crop, ((5, 9), (20, 3), (0, 0)))
    actual = [
        *get_embedder().embed([Image.fromarray(crop).convert("RGBA"), rotated]),
        *get_embedder().embed_boxes(frame, [[20, 5, 64, 115, 0.9]]),
    ]
    np.testing.assert_array_equal(actual, get_embedder().embed([crop] * 3))
    assert get_embedder().embed_boxes(frame, []).shape == (0, 256)
    for box, message in (
        ([0.1, 0.1, 0.5, 0.9], "fractions of the frame"),
        ([40, 50, 20, 30], "not a width and a height"),
        ([500, 5, 540, 115], "No box covers"),
    ):
        with pytest.raises(MslgError, match=message):
            get_embedder().embed_boxes(frame, [box])


@pytest.mark.slow
def test_tensors_in_either_layout_give_the_arrays_embeddings():
    torch = pytest.importorskip("torch")
    crops = np.stack([get_person_crop(0), get_person_crop(1)])
    channels_first = torch.from_numpy(crops).permute(0, 3, 1, 2)
    for tensors in (torch.from_numpy(crops), channels_first, list(channels_first)):
        np.testing.assert_array_equal(get_embedder().embed(tensors), get_embedder().embed(crops))
    with pytest.raises(MslgError, match=r"float32.*from 0 to 255"):
        get_embedder().embed(channels_first / 255)
