"""`gpurail site`, with a file for each of its actions."""

import importlib
from collections.abc import Sequence

from gpurail.cli.actions import choose

ACTIONS = {
    "snapshot": "save this machine as root sees it, for every user's gpurail",
    "hooks": "print, install or remove the Slurm or PBS hook that meters every job",
    "check": "name the nodes that have stopped reporting",
    "pack": "pack the ledger's finished days into Parquet",
    "queue": "set up one queue for all this machine's users, or drain a GPU",
    "metrics": "serve what `gpurail top` shows to Prometheus",
    "kubernetes": "be a node's link driver, so that pods get GPUs with their own NICs",
    "nomad": "install a device plugin that offers each rail as one device",
}


def main(arguments: Sequence[str]) -> int:
    purpose = "Set up a machine or a cluster for all its users."
    if not (name := choose("site", purpose, ACTIONS, arguments)):
        return 0
    return int(importlib.import_module(f"{__name__}.{name}").main(arguments[1:]))
