"""The part of a GPU that a job's shards stand for. A prolog's variables name the whole GPU."""

from gpurail.schedulers.commands import SchedulerError
from gpurail.schedulers.slurm import conf, lookup
from gpurail.schedulers.slurm.values import parse_gres


def share_of(job: str, node: str, slurm_conf: str) -> float:
    """1 for whole GPUs. The controller is asked only where the site has shards."""
    if not any("shard" in line.get("grestypes", "") for line in conf.lines(slurm_conf)):
        return 1.0
    try:
        own = lookup.components(job, heterogeneous=False)[0]
        _, held = parse_gres(own.gres.get(node, ""))
        if not held:
            return 1.0
        gpus, shards = parse_gres(lookup.gres_of(node))
    except SchedulerError:
        return 1.0
    return min(1.0, held * sum(gpus.values()) / (shards or 1)) or 1.0
