"""Command-line URLs stay out of the process list."""

import socket
import subprocess
from pathlib import Path

import pytest

from tests.support import programs


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/cmdline").exists(), reason="there is no /proc")
def test_url_reaches_the_camera_but_not_the_process_list(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as camera:
        camera.settimeout(60)
        url = f"rtsp://admin:hunter2@127.0.0.1:{camera.getsockname()[1]}/secret-path"
        with programs.start_mslg("reid", url, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
            try:
                with camera.accept()[0] as connection:
                    request, command_line = connection.recv(1000), Path(f"/proc/{process.pid}/cmdline").read_bytes()
            finally:
                process.kill()
    assert b"/secret-path" in request
    assert command_line.split(b"\0")[-3:-1] == [b"reid", b"URL"]
