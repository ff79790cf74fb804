"""The default thread count. ONNX Runtime's own ignores CPU affinity, cgroup quotas and OMP_NUM_THREADS."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def get_default_thread_count(root: Path = Path("/")) -> int:
    """Return one thread per physical core that this process may use. `root` holds /proc and /sys."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return min(int(requested), os.process_cpu_count() or 1)
    if sys.platform != "linux":
        return 0  # ONNX Runtime's default, the physical cores
    return min([_count_physical_cores(root), *_iterate_cpu_quotas(root)])


def _count_physical_cores(root: Path) -> int:
    cpus = os.sched_getaffinity(0)
    with suppress(OSError):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({(root / topology.format(cpu)).read_text() for cpu in cpus})
    return len(cpus)


def _iterate_cpu_quotas(root: Path) -> Iterator[int]:
    """Yield the quota in CPUs of this process's cgroup and of each ancestor, for cgroup v1 and v2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(
                    int, " ".join((root / mount / directory / file).read_text() for file in files).split()
                )
                if quota > 0:
                    yield math.ceil(quota / period)
