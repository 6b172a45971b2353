"""Keeping command-line URLs, of which any part may be a password, out of the process list and stderr."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

_HIDDEN_ARGUMENTS_VARIABLE = "MSLG_HIDDEN_ARGUMENTS"


class _RedactingStream:
    """A text stream wrapper that replaces each key of `replacements` with its value, longest key first."""

    def __init__(self, stream: TextIO, replacements: dict[str, str]) -> None:
        self._stream, self._replacements = stream, replacements

    def write(self, text: str) -> int:
        for url in sorted(self._replacements, key=len, reverse=True):
            text = text.replace(url, self._replacements[url])
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # writes to the underlying buffer would bypass redaction
            raise AttributeError(name)
        return getattr(self._stream, name)


def redact_urls_on_stderr(arguments: Sequence[str]) -> None:
    """Wrap `sys.stderr` to redact the URLs in `arguments`, because a usage error quotes the invalid argument."""
    values = [text.partition("=")[2] if text.startswith("--") else text for text in arguments]
    if urls := [value for value in values if "://" in value]:
        from mslg.urls import redact_url

        replacements = {
            spelling: redact_url(url) for url in urls for spelling in (url, str(Path(url)), repr(url)[1:-1])
        }
        sys.stderr = _RedactingStream(sys.stderr, replacements)


def hide_urls_from_process_list() -> None:
    """Restart the process with its URL arguments in the environment, which other users cannot read.

    In the restarted process, this restores `sys.argv`. Without a URL, or outside POSIX, it does nothing.
    """
    if hidden_arguments := os.environ.pop(_HIDDEN_ARGUMENTS_VARIABLE, None):
        sys.argv[1:] = json.loads(hidden_arguments)
    elif os.name == "posix" and (urls := {text for text in sys.argv[1:] if "://" in text and text in sys.orig_argv}):
        public_arguments = ["URL" if text in urls else text for text in sys.orig_argv[1:]]
        environment = os.environ | {_HIDDEN_ARGUMENTS_VARIABLE: json.dumps(sys.argv[1:])}
        os.execve(sys.executable, [sys.executable, *public_arguments], environment)
