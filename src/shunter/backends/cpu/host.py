"""What this machine, and the container that we may be in, lets us use."""

import logging
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from shunter import environment
from shunter.backends.cpu import _native
from shunter.errors import LoadError

log = logging.getLogger(__name__)

ROOT = Path("/")
FEWEST_THREADS = 4
"""With fewer fast cores than this, second threads and slow cores are too large a share to lose."""


def instruction_set() -> str:
    supported = _native.instruction_sets()
    forced = environment.variable("SHUNTER_ISA")
    if forced and forced not in supported:
        raise LoadError(f"SHUNTER_ISA is {forced}, but this processor runs {', '.join(supported)}")
    return forced or supported[0]


def thread_count(requested: int | None) -> int:
    """`--threads` is obeyed. vllm-i64's variable is clamped to the processors, as it is there."""
    available = processors()
    if requested:
        if requested > available:
            log.warning("%d threads on %d processors will be slow", requested, available)
        return requested
    if setting := (environment.variable("VLLM_I64_CPU_THREADS") or "").strip():
        try:
            return min(max(1, int(setting)), available)
        except ValueError:
            raise LoadError(f"VLLM_I64_CPU_THREADS is {setting!r}, not a number") from None
    return min(available, max(fast_cores() or available, FEWEST_THREADS))


def limit_threads(threads: int) -> None:
    """Leaves cores to other processes, from the next operation on. Zero lifts the limit."""
    _native.limit_threads(threads)


def fast_cores(root: Path = ROOT) -> int:
    """The physical cores that we may use, less any efficiency cores. Zero if they are hidden."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu"]
        return int(subprocess.run(command, capture_output=True, check=False).stdout.strip() or 0)
    # Intel lists its efficiency cores. Arm rates all of them, and its middle ones are worth having.
    atoms = _cpu_list(root / "sys/devices/cpu_atom/cpus")
    capacities: dict[frozenset[int], int] = {}
    for cpu in os.sched_getaffinity(0):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        if core := _cpu_list(folder / "topology/thread_siblings_list"):
            capacities[core] = 0 if cpu in atoms else max(_numbers(folder / "cpu_capacity") or [1])
    return sum(2 * capacity >= max(capacities.values()) for capacity in capacities.values())


def processors(root: Path = ROOT) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limit: float = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limit = min(limit, quota[0] / quota[1])
    # Rounded down: a thread too many gets the whole pool throttled.
    return max(1, math.floor(limit))


def free_memory(root: Path = ROOT) -> int:
    """Bytes that we can still take, counting file cache that the system would give up."""
    free = _entry(root / "proc/meminfo", "MemAvailable:") * 1024
    free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    for group in _control_groups(root, "memory"):
        names = "memory.max", "memory.high", "memory.limit_in_bytes"
        if limits := [limit for name in names for limit in _numbers(group / name)]:
            free = min(free, min(limits) - _unreclaimable(group))
    return free


def _unreclaimable(group: Path) -> int:
    used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
    stat = group / "memory.stat"
    # In the first version of the interface, only the totals include the groups below.
    lists = "active_file", "inactive_file"
    return sum(used) - sum(_entry(stat, f"total_{name}") or _entry(stat, name) for name in lists)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our own group and those above it, under either version of the interface."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The words that mean "no limit", `max` and `-1`, are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _cpu_list(path: Path) -> frozenset[int]:
    """From ranges, such as `0-3,8`."""
    ranges = (part.split("-") for part in _read(path).replace(",", " ").split())
    return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def _entry(path: Path, name: str) -> int:
    words = _read(path).split()
    return int(words[words.index(name) + 1]) if name in words else 0
