"""Downloads from huggingface.co. Only the request for the file is sent."""

import logging
import re
from pathlib import Path

from mslg.errors import MslgError

log = logging.getLogger(__name__)
_MODEL_SUFFIXES = (".safetensors", ".onnx", ".xml", ".pt", ".pth")


def is_hub_id(source: str) -> bool:
    """Return whether `source` has the form OWNER/NAME or OWNER/NAME:FILE, and is unlikely to be a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(:[\w./-]+)?", source)
    return bool(match and not Path(match[1]).exists() and not match[2].endswith(_MODEL_SUFFIXES))


def download_hub_file(
    repository: str, name: str, alternative: str = "pass --detections or --detector FILE.onnx"
) -> Path | None:
    """Return the cached path of file `name`, downloading it if needed, or None if `repository` has no such file.

    If the download fails, the error message suggests `alternative`.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        log.info(f"Downloading {name} of {repository} from huggingface.co, once.")
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the HTTP client's exceptions have no narrower common base class
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        raise MslgError(
            f"Cannot download {repository} from huggingface.co ({str(error).strip().splitlines()[0][:160]}). "
            f"Check the name, the network and the disk; or {alternative}."
        ) from error
