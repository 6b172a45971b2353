"""The `mslg` command. Each subcommand imports its dependencies lazily, so that startup is fast."""

import errno
import gc
import logging
import os
import sys

import typer

from mslg.cli import bench, clip, doctor, evaluate, export, gallery, reid, report, reproduce, search, serve, train
from mslg.cli.secrets import hide_urls_from_process_list, redact_urls_on_stderr
from mslg.errors import MslgError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(reid.reid)
app.command()(report.report)
app.command()(search.search)
app.command()(clip.clip)
app.command()(serve.serve)
app.command()(train.train)
app.command()(export.export)
app.command()(evaluate.evaluate)
app.command()(reproduce.reproduce)
app.command()(bench.bench)
app.command()(doctor.doctor)
app.add_typer(gallery.app, name="gallery")


class _ConsoleHandler(logging.Handler):
    """A log handler that prints through the Rich console, above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from mslg.progress import console

        console.print(("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"mslg {version('mslg')}")
        raise typer.Exit


@app.callback()
def _configure_logging(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Show the version."),
) -> None:
    """Person re-identification: who appears when, and on which camera."""
    from mslg.progress import show_progress

    logger = logging.getLogger("mslg")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only rank 0 logs progress
        logger.setLevel(logging.INFO)
        show_progress()


def main() -> None:
    """Run the CLI. An `MslgError` or `OSError` exits with a message instead of a traceback."""
    hide_urls_from_process_list()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # the default threshold triggers about 100 collections during imports alone
    # OpenVINO imports its model converter if it can, which no command uses and which doubles its import time.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    redact_urls_on_stderr(sys.argv[1:])
    try:
        app()
    except OSError as error:
        remedy = (
            "Free some space and run again." if error.errno == errno.ENOSPC else "Check the path and its permissions."
        )
        sys.exit(f"Error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}. {remedy}")
    except MslgError as error:
        sys.exit(f"Error: {error}")
    finally:
        if "triton" not in sys.modules:  # triton prints a leak report unless its objects are collected
            gc.freeze()  # skips the garbage collection at exit
