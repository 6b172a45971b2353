"""Embedders on huggingface.co: bundles, checkpoints and third-party ONNX graphs."""

import logging
import re
from pathlib import Path

import onnx

from mslg.errors import MslgError
from mslg.filesystem import get_cache_directory, hash_file, replace_atomically
from mslg.runtime.inference import hub
from mslg.runtime.inference.bundle import CHECKPOINT, MANIFEST, Bundle, Manifest, write_manifest, write_reference
from mslg.runtime.inference.preprocessing import Preprocessing, load_identity_crops
from mslg.runtime.inference.third_party import OnnxEmbedder

log = logging.getLogger(__name__)
_DEFAULT_FILES = (MANIFEST, "onnx/model.onnx", "model.onnx", CHECKPOINT)  # in order of preference
_MAX_BATCH = 64


def download_model(hub_id: str) -> Path:
    """Return the cached bundle directory or model file for `hub_id`, which is OWNER/NAME or OWNER/NAME:FILE."""
    repository, _, requested_file = hub_id.partition(":")
    file_names = (requested_file,) if requested_file else _DEFAULT_FILES
    download_error = None
    for file_name in file_names:
        try:
            path = hub.download_hub_file(repository, file_name, "give the path of a bundle or a checkpoint")
        except MslgError as error:  # hub mirrors report a missing file with non-standard errors
            download_error = download_error or error
            continue
        if path:
            return _download_bundle(repository, path.parent, file_name) if path.name == MANIFEST else path
    if download_error:
        raise MslgError(f"{hub_id}: no such model on this machine. {download_error}") from download_error
    raise MslgError(f"{repository} has no {' or '.join(file_names)}. Name the model's file, as in {repository}:FILE.")


def _download_bundle(repository: str, directory: Path, manifest_name: str) -> Path:
    """Download the files that the manifest in `directory` lists, and return `directory`.

    Engines contain machine code, so they are not downloaded. The TensorRT backend builds them from the graphs.
    """
    manifest = Bundle(directory).manifest
    for name in manifest.files.keys() | manifest.engines.keys():
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise MslgError(f"{repository}: {manifest_name} lists the invalid file name {name!r}. Use another model.")
    for name in manifest.files.keys() - manifest.engines.keys():
        if not hub.download_hub_file(repository, manifest_name.removesuffix(MANIFEST) + name, "give a local bundle"):
            raise MslgError(f"{repository} lacks {name}, which its {MANIFEST} lists. Upload the whole bundle.")
    return directory


def wrap_graph(path: Path) -> Path:
    """Return the directory of a cached FP32 bundle of the third-party ONNX embedder at `path`, writing it if needed.

    Like any bundle, it is validated against the original graph's outputs whenever it is loaded.
    """
    directory = get_cache_directory() / "embedders" / hash_file(path)[:16]
    if directory.is_dir():
        return directory
    log.info(f"Wrapping {path.name} as a bundle, once.")
    embedder = OnnxEmbedder(path, Preprocessing())
    crops = load_identity_crops(embedder.input_size)[0][::18]
    embeddings = embedder.run(crops)
    manifest = Manifest(
        input_size=embedder.input_size,
        descriptor_size=embeddings.shape[1],
        max_batch=_MAX_BATCH if embedder.has_dynamic_batch else 1,
        weights_hash=embedder.weights_hash,
    )
    try:
        with replace_atomically(directory) as scratch_directory:
            scratch_directory.mkdir()
            onnx.save(embedder.build_graph(half=False), scratch_directory / "fp32.onnx")
            write_reference(scratch_directory, crops, embeddings)
            write_manifest(scratch_directory, manifest)
    except OSError as error:
        if not directory.is_dir():  # otherwise another process wrote the same bundle first
            raise MslgError(f"{directory}: {error.strerror}. Set MSLG_CACHE to a writable directory.") from error
    return directory
