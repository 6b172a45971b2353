"""The Jinja environment of the report and the served page, with its filters and static files."""

import base64
import os
import posixpath
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.bccache import Bucket
from markupsafe import Markup

from mslg.errors import MslgError
from mslg.filesystem import get_cache_directory, write_to_cache
from mslg.runtime.results import presenter
from mslg.times import format_duration, format_offset

STATIC_DIRECTORY = Path(__file__).with_name("page") / "static"
_RELATIVE_IMPORT = re.compile(r'(?m)^(import (?:.* from )?)"(\.[^"]+)";$')


class _TemplateCache(jinja2.BytecodeCache):
    """Keeps compiled templates in the cache directory. Unlike Jinja's own class, it works if that is not writable."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            bucket.bytecode_from_string((get_cache_directory() / "templates" / bucket.key).read_bytes())

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(MslgError):
            write_to_cache(get_cache_directory() / "templates" / bucket.key, bucket.bytecode_to_string())


def render_template(template_name: str, **values: Any) -> str:
    return _get_environment().get_template(template_name).render(values)


def build_import_map(entry_point: str) -> dict[str, dict[str, str]]:
    """Return an import map that embeds the module `entry_point` and all that it imports, as data URLs.

    Modules are named by their paths in `STATIC_DIRECTORY`. A data URL has no base, so relative imports are rewritten.
    """
    data_urls: dict[str, str] = {}

    def embed_module(name: str) -> str:
        def rewrite_import(match: re.Match[str]) -> str:
            return f'{match[1]}"{embed_module(posixpath.normpath(f"{name}/../{match[2]}"))}";'

        if name not in data_urls:
            source = _RELATIVE_IMPORT.sub(rewrite_import, _read_static_file(name))
            data_urls[name] = f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
        return name

    embed_module(entry_point)
    return {"imports": data_urls}


def _read_static_file(name: str) -> Markup:
    return Markup((STATIC_DIRECTORY / name).read_text("utf-8"))


def _format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(STATIC_DIRECTORY.with_name("templates"))
    environment = jinja2.Environment(
        loader=loader, bytecode_cache=_TemplateCache(), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {"read_static_file": _read_static_file, "build_import_map": build_import_map}
    environment.filters |= {
        "basename": os.path.basename,  # reports are shared, so omit local directory paths
        "colour": presenter.format_colour,
        "count_of": _format_count,
        "css_inset": presenter.format_css_inset,
        "duration": format_duration,
        "number": "{:,}".format,
        "offset": format_offset,
        "preview_url": presenter.make_preview_url,
        "step_label": presenter.format_step_label,
    }
    return environment
