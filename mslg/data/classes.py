"""Recognition of the person class among an annotation tool's class names."""

import re
import unicodedata
from collections.abc import Collection

_PERSON_NAME = re.compile(r"(person|people|pedestrian|human|adult|child)s?|(wo)?m[ae]n|children")
# MOT16's classes that look like people and are neither counted nor false positives, and VisDrone's ignored regions.
_DISTRACTOR_NAMES = ("person on vehicle", "static person", "distractor", "reflection", "ignored regions", "ignore")


def _normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def is_person_class(name: str, person_classes: Collection[str] = ()) -> bool:
    """Return whether `name` is one of `person_classes` or, if that is empty, a usual name for people."""
    if person_classes:
        return _normalise_name(name) in map(_normalise_name, person_classes)
    return bool(_PERSON_NAME.fullmatch(_normalise_name(name)))


def is_distractor_class(name: str) -> bool:
    return _normalise_name(name) in _DISTRACTOR_NAMES
