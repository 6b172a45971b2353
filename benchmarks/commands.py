"""Measure the run time and memory of subprocesses."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

MSLG = Path(sys.executable).with_name("mslg")


def measure_command(*command, **options):
    """Run `command` with the Popen `options`, and return its wall time in seconds and peak resident memory in MB."""
    start_s = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start_s, usage.ru_maxrss / 1024


def measure_command_cpu(*command, **options):
    """Return the same as `measure_command`, with the CPU time in seconds between its two values."""
    start_cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, megabytes = measure_command(*command, **options)
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s, megabytes
