"""The number of compute threads that this process should use."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is valid, or else the CPU count that affinity and the cgroup quota allow."""
    # OpenMP accepts a list, with one value per nesting level, and treats an invalid value as unset.
    if match := re.fullmatch(r"\s*0*([1-9]\d*)\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", "")):
        return int(match[1])
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpu_count, _read_cpu_quota() or cpu_count)


def _read_cpu_quota() -> int | None:
    """Return the cgroup CPU quota in cores, rounded up, or None if there is none.

    A container reports all of its host's cores, but is throttled if it exceeds the quota.
    """
    for file_names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup versions 2 and 1
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP_ROOT / name).read_text() for name in file_names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None
