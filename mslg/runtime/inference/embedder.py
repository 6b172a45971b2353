"""The embedder, which maps person crops to appearance embeddings."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mslg.arrays import convert_to_numpy, convert_to_rgb, is_tensor, move_channels_last
from mslg.box_rows import parse_box_rows
from mslg.errors import MslgError
from mslg.geometry import is_visible
from mslg.images import crop_image, read_batch, stack_crops
from mslg.progress import track_progress
from mslg.runtime.inference.batch_scheduler import BatchScheduler, validate_batch_size
from mslg.runtime.inference.networks import BareCheckpoint, open_network, validate_bundle

_CHUNK_SIZE = 512


class EmbedderLike(Protocol):
    """What indexing needs of an `Embedder`, which may be in another process."""

    input_size: tuple[int, int]
    size: int

    def embed_resized(self, batch: np.ndarray) -> np.ndarray: ...


class Embedder:
    """Embeds person crops as unit vectors, whose dot product is their appearance similarity.

    Args:
        model: A bundle or a checkpoint. The default is the bundled model.
        backend: One of tensorrt, cuda, cpu, openvino or torch, optionally with a precision, as in cpu-fp32. The default
            is the fastest that works.
        device_index: The GPU to run on.
        batch_size: The maximum number of crops in one call to the network, up to the bundle's `max_batch`.
        scheduler: Loads and owns the network, and then determines the device. By default the embedder has its own.
    """

    def __init__(
        self,
        model: Path | str | None = None,
        backend: str | None = None,
        *,
        device_index: int = 0,
        batch_size: int | None = None,
        scheduler: BatchScheduler | None = None,
    ) -> None:
        network = open_network(model)
        validate_batch_size(batch_size, network.largest_input[0])
        network.largest_input = (batch_size or network.largest_input[0], *network.largest_input[1:])
        self._scheduler = scheduler or BatchScheduler(device_index)
        self._queue = self._scheduler.load_network(network, backend, partial(validate_bundle, network))
        self.backend = self._queue.opened.name
        self.input_size: tuple[int, int] = (network.largest_input[1], network.largest_input[2])
        if isinstance(network, BareCheckpoint):
            self.weights_hash = network.weights_hash
            self.size: int = self.embed_resized(np.zeros((1, *self.input_size, 3), np.uint8)).shape[1]
            return
        self.weights_hash, self.size = network.manifest.weights_hash, network.manifest.descriptor_size or 0

    def embed(self, crops: Iterable[Any]) -> np.ndarray:
        """Return (n, size) float32 L2-normalised embeddings of crops of any height and width.

        `crops` holds RGB uint8 arrays, tensors or PIL images. It may also be one uint8 tensor on any device, of shape
        (n, height, width, 3) or (n, 3, height, width).
        """
        if is_tensor(crops):
            crops = move_channels_last(convert_to_numpy(crops, "crops"))
        checked_crops = (convert_to_rgb(crop, f"Crop {index}") for index, crop in enumerate(crops))
        embedding_chunks = [np.empty((0, self.size), np.float32)]
        for chunk in batched(checked_crops, _CHUNK_SIZE):
            embedding_chunks.append(self.embed_resized(stack_crops(chunk, len(chunk), self.input_size)))
        return np.concatenate(embedding_chunks)

    def embed_boxes(self, frame: Any, boxes: Any) -> np.ndarray:
        """Return the same as `embed`, with one row for each of the `boxes` in the RGB image `frame`.

        `boxes` may be in any form that `parse_box_rows` takes. Scores and classes are ignored.
        """
        rgb, rows = convert_to_rgb(frame, "The frame"), parse_box_rows(boxes)
        if len(rows) and not is_visible(rows, rgb.shape).any():
            raise MslgError(
                f"No box covers 2 x 2 pixels of the {rgb.shape[1]}x{rgb.shape[0]} frame: the first is "
                f"{rows[0, :4].tolist()}. Give left, top, right and bottom in pixels."
            )
        return self.embed(crop_image(rgb, box) for box in rows[:, :4])

    def embed_resized(self, batch: np.ndarray) -> np.ndarray:
        """Return the same as `embed`, for a non-empty uint8 batch of shape (n, *input_size, 3)."""
        embeddings = self._queue.submit(batch).result()[0]
        if not np.isfinite(embeddings).all():
            raise MslgError(f"The model gave a value that is not finite on {self.backend}. Use an fp32 backend.")
        return embeddings

    def embed_files(self, paths: Sequence[Path]) -> np.ndarray:
        """Return the same as `embed`, for image files. The next chunk is decoded while the current one is embedded."""
        embeddings = np.empty((len(paths), self.size), np.float32)
        with track_progress("Embedding", len(paths)) as update_progress, ThreadPoolExecutor(1) as executor:
            future = executor.submit(read_batch, paths[:_CHUNK_SIZE], self.input_size)
            for start in range(0, len(paths), _CHUNK_SIZE):
                batch, end = future.result(), start + _CHUNK_SIZE
                future = executor.submit(read_batch, paths[end : end + _CHUNK_SIZE], self.input_size)
                embeddings[start:end] = self.embed_resized(batch)
                update_progress(end)
        return embeddings

    def close(self) -> None:
        """Close the scheduler, with every network that it has loaded."""
        self._scheduler.close()

    def __enter__(self) -> "Embedder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
