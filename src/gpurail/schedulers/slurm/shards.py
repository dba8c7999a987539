"""The part of a GPU that a job's shards stand for. A prolog's variables name the whole GPU."""

import re

from gpurail.launch.engines import expand_hostlist
from gpurail.schedulers.commands import SchedulerError, run
from gpurail.schedulers.slurm import conf

_PATIENCE_S = 15.0


def share_of(job: str, node: str, slurm_conf: str) -> float:
    """1 for whole GPUs. The controller is asked only where the site has shards."""
    if not any("shard" in line.get("grestypes", "") for line in conf.lines(slurm_conf)):
        return 1.0
    try:
        told = run(("scontrol", "--details", "show", "job", job), _PATIENCE_S)
        block = told.partition(f"JobId={job} ")[2].partition("\nJobId=")[0]
        rows = re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", block)
        held = sum(_count("shard", gres) for nodes, gres in rows if node in expand_hostlist(nodes))
        if not held:
            return 1.0
        told = run(("scontrol", "show", "node", node), _PATIENCE_S)
    except SchedulerError:
        return 1.0
    gres = "".join(re.findall(r"(?m)^ +Gres=(\S*)", told))
    return min(1.0, held * _count("gpu", gres) / (_count("shard", gres) or 1)) or 1.0


def _count(name: str, gres: str) -> int:
    entries = re.sub(r"\([^)]*\)", "", gres).split(",")
    found = (re.fullmatch(rf"{name}(?::[^:]*)?:([0-9]{{1,6}})", each) for each in entries)
    return sum(int(each[1]) for each in found if each)
