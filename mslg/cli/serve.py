from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mslg.cli.options import Backend, BatchSize, Detector, DetectorSize, DeviceIndex, Model
from mslg.cli.signals import install_stop_handlers
from mslg.errors import guard_import


def serve(
    site: Annotated[Path, Argument(help="The site file.")],
    port: Annotated[int, Option(min=0, max=65535, help="The HTTP port. 0 selects a free port.")] = 8750,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 exposes it to the network.")] = "127.0.0.1",
    model: Model = None,
    backend: Backend = None,
    detector: Detector = None,
    detector_size: DetectorSize = None,
    device_index: DeviceIndex = 0,
    batch_size: BatchSize = None,
) -> None:
    """Monitor a site's cameras and directories as a service, with events, an HTTP API and a review page."""
    stop = install_stop_handlers()
    with guard_import("serve"):
        from mslg.service import server
    from mslg.runtime.pipeline.models import ModelOptions

    server.serve(
        site, host, port, ModelOptions(model, backend, detector, detector_size, device_index, batch_size), stop
    )
