"""Enrolment of a person from photos, so that later footage is matched to them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mslg.errors import MslgError
from mslg.images import crop_image, decode_image, encode_jpeg
from mslg.rerank import l2_normalize
from mslg.runtime.gallery import editing, enrolled_photos, history, identities, tags
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.history import EditKind
from mslg.runtime.gallery.queries.people import get_name
from mslg.runtime.inference.embedder import Embedder
from mslg.runtime.pipeline.gallery.undo import record_edit
from mslg.runtime.results.contents import Photo
from mslg.runtime.tracking.open_tracklet import shrink_for_storage


class EnrolledCrop(NamedTuple):
    jpeg: bytes
    embedding: np.ndarray  # (d,), L2-normalized


def embed_crops(photos: Sequence[Photo], embedder: Embedder) -> list[EnrolledCrop]:
    """Return the person's crop from each of `photos`, as it will be stored."""
    jpegs = [encode_jpeg(shrink_for_storage(crop_image(photo.rgb, photo.box))) for photo in photos]
    return [EnrolledCrop(jpeg, _embed_jpeg(jpeg, embedder)) for jpeg in jpegs]


def enroll_person(
    database: Database, name: str, crops: Sequence[EnrolledCrop], new_tags: Sequence[str], matched_id: int | None
) -> int:
    """Add `crops` and the normalized `new_tags` to the person named `name`, and return their id.

    If nobody has that name, it is given to `matched_id`, the stored person who matches the crops, since later footage
    would go to them rather than to a new id. If that is None or has another name, a person is created. Call this inside
    a transaction.
    """
    existing_ids = editing.find_named_people(database, name)
    if len(existing_ids) > 1:
        raise MslgError(
            f"People {', '.join(map(str, existing_ids))} are all named {name!r}. "
            "Merge or rename them, and enroll again."
        )
    description = f'Enroll "{name}" from {len(crops)} photo{"s" * (len(crops) > 1)}'
    if not existing_ids and matched_id and get_name(database, matched_id) == "":
        existing_ids = [matched_id]
        description += f", as the matching person {matched_id}"
    edit_id = record_edit(database, EditKind.ENROLL, description, existing_ids)
    if existing_ids:
        [identity] = existing_ids
    else:
        identity = database.insert("people", name=name)
        history.add_people(database, edit_id, [identity])
    editing.set_name(database, identity, name)
    for crop in crops:
        enrolled_photos.add_photo(database, identity, crop.jpeg, crop.embedding)
    tags.add_tags(database, identity, new_tags)
    identities.invalidate_appearances(database, [identity])
    return identity


def reembed_photos(database: Database, embedder: Embedder) -> None:
    """Recompute the embedding of every enrolled photo from its stored crop."""
    people = enrolled_photos.list_enrolled_people(database)
    for photo_id in (id for person in people for id in enrolled_photos.list_photo_ids(database, person)):
        embedding = _embed_jpeg(enrolled_photos.load_photo(database, photo_id) or b"", embedder)
        enrolled_photos.set_photo_embedding(database, photo_id, embedding)
    identities.invalidate_appearances(database, people)


def compute_mean_embedding(database: Database, identity: int) -> np.ndarray:
    """Return the L2-normalized mean (d,) embedding of a person's enrolled photos."""
    if not (blobs := enrolled_photos.load_photo_embeddings(database, identity)):
        raise MslgError(f"Person {identity} has no enrolled photo. Add one with `mslg gallery enroll`.")
    return l2_normalize(np.sum([np.frombuffer(blob, np.float32) for blob in blobs], 0))


def _embed_jpeg(jpeg: bytes, embedder: Embedder) -> np.ndarray:
    """Return the L2-normalized sum of the embeddings of a stored crop and its horizontal flip."""
    crop = decode_image(jpeg)
    return l2_normalize(embedder.embed([crop, crop[:, ::-1]]).sum(0))
