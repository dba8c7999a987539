"""What one run of a command takes."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpurail.base import procfs

# A child starts with its parent's peak memory, so a small process starts it and reads the figures.
_STARTER = """
import os, sys, time
began = time.perf_counter()
nowhere = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=nowhere)
_, status, used = os.wait4(child, 0)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
sys.exit(bool(status))
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_bytes: float

    def __str__(self) -> str:
        return f"{self.wall_s:6.2f} s{self.memory_bytes / (1 << 20):6.0f} MiB"


class Footprint(NamedTuple):
    memory_bytes: int
    files: int

    def __str__(self) -> str:
        return f"{self.memory_bytes / (1 << 20):.1f} MiB and {self.files} open files"


def footprint(pid: int) -> Footprint:
    return Footprint(int(procfs.status(pid, "VmRSS")) << 10, len(os.listdir(f"/proc/{pid}/fd")))


def cost(command: Sequence[str], variables: Mapping[str, str] | None = None) -> Cost:
    starter = (sys.executable, "-S", "-c", _STARTER, *command)
    figures = subprocess.check_output(starter, env={**os.environ, **(variables or {})})
    return Cost(*map(float, figures.split()))


def cpu_seconds(pid: int) -> float:
    """From the process's own clock, which is far finer than the ticks in /proc."""
    return time.clock_gettime(~pid << 3 | 2)
