"""A data set and a network small enough to train in seconds."""

import numpy as np

from mslg.images import encode_jpeg
from mslg.training.config import load_config

SETTINGS = [
    "init=random",
    "model.backbone=resnet18",
    "model.blocks=[1,1,1]",
    "model.input_size=[32,16]",
    "model.orders=[1,2]",
    "model.neck_width=32",
    "model.stripes=2",
    "model.embedding_size=16",
    "batch_people=4",
    "batch_remixes=4",
    "augment.colour=0.3",
    "holdout=0.2",
    "device=cpu",
]
FLAGS = [part for setting in SETTINGS for part in ("--set", setting)]


def make_config(*overrides, **values):
    return load_config("edge", None, [*SETTINGS, *overrides], **values)


def write_image(path, person_id=0, image_index=0):
    """Write a JPEG crop whose stripe colours depend on `person_id`, with noise that also depends on `image_index`."""
    stripes = np.random.default_rng(person_id).integers(30, 225, (4, 1, 3)).repeat(8, 0).repeat(16, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng([person_id, image_index]).integers(-30, 30, stripes.shape)
    path.write_bytes(encode_jpeg((stripes + noise).astype(np.uint8)))
    return path


def write_market(root):
    """Write a Market-1501 layout with 10 training and 5 test identities, and return `root`."""
    splits = {"bounding_box_train": (range(1, 11), range(4)), "query": (range(11, 16), [0])}
    for directory, (person_ids, image_indices) in (
        splits | {"bounding_box_test": (range(11, 16), range(1, 5))}
    ).items():
        for person_id in person_ids:
            for image_index in image_indices:
                write_image(
                    root / directory / f"{person_id:04d}_c{image_index % 2 + 1}s1_{image_index}.jpg",
                    person_id,
                    image_index,
                )
    return root
