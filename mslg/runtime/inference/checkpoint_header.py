"""Reading of checkpoint metadata without importing torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from mslg.errors import MslgError

CHECKPOINT_FORMAT = 1


def read_header(path: Path) -> dict[str, str]:
    """Return a checkpoint's safetensors metadata after checking its format version. `kind` defaults to embedder."""
    try:
        with safe_open(path, "np") as file:
            header = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise MslgError(f"{path}: not a readable checkpoint ({error}). Use one written by `mslg train`.") from error
    if not header.get("mslg_format", "").isdigit():
        raise MslgError(f"{path}: not an mslg checkpoint. Use one written by `mslg train`.")
    if int(header["mslg_format"]) > CHECKPOINT_FORMAT:
        raise MslgError(f"{path}: written by a newer mslg (format {header['mslg_format']}). Upgrade mslg.")
    return {"kind": "embedder"} | header
