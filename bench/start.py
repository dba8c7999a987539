"""What `gpurail run` adds to a command, from its start to its summary."""

import sys
from statistics import median

from bench.cost import cost
from bench.verdict import verdict
from tests.stand_in.machines import Node

ROUNDS = 25
COMMANDS = {
    "python -c pass": (sys.executable, "-c", "pass"),
    "gpurail run -- true": ("gpurail", "run", "--", "true"),
    "gpustat": ("gpustat",),
}


def run(node: Node) -> None:
    print(f"Start: medians of {ROUNDS} rounds, taking turns")
    rounds = [[cost(command) for command in COMMANDS.values()] for _ in range(ROUNDS)]
    walls, cpus = ([median(r[n][kind] for r in rounds) for n in range(3)] for kind in range(2))
    for name, wall, cpu in zip(COMMANDS, walls, cpus, strict=True):
        print(f"  {name:22}{wall * 1000:7.0f} ms{cpu * 1000:7.0f} ms of CPU")
    verdict("against bare Python", walls[1] / walls[0], 8)
    verdict("against gpustat", walls[1] / walls[2], 1)
    verdict("against gpustat, by CPU, since it also sleeps", cpus[1] / cpus[2], 1)
