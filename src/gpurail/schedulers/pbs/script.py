"""An order as a qsub script."""

import math
from collections.abc import Sequence

from gpurail.base.units import MIB
from gpurail.schedulers import batch
from gpurail.schedulers.order import Order


def write(order: Order, after: Sequence[str]) -> str:
    spec = order.spec
    if order.fraction:
        raise order.refuse("a fraction of a GPU", "Ask for --gpus 1")
    lines = [f"-N {order.plain_name('A-Za-z0-9_.+-', 236)}", f"-l select={_chunks(order)}"]
    if not any("place=" in each for each in order.options):
        lines.append("-l place=scatter")
    if spec.limit_s:
        minutes, seconds = divmod(math.ceil(spec.limit_s), 60)
        lines.append(f"-l walltime={minutes // 60:02}:{minutes % 60:02}:{seconds:02}")
    for letter, flag, value in (("q", "--queue", spec.queue), ("A", "--account", spec.account)):
        lines += [f"-{letter} {order.word(flag, value)}"] if value else []
    if after:
        lines.append(f"-W depend=afterok:{':'.join(order.word('--after', each) for each in after)}")
    if spec.priority:
        lines.append(f"-p {max(-1024, min(1023, spec.priority))}")
    lines += ["-S /bin/bash", "-j oe"]
    lines = batch.unless_given(order, lines, "-l", "-W")
    return batch.script(
        order, "#PBS", lines, batch.through_launcher(order, ("mpiexec", "pbs_tmrsh"))
    )


def _chunks(order: Order) -> str:
    """Sites define the resources for GPUs and their models."""
    profile, parts = order.profile, [str(order.spec.nodes)]
    parts += [f"ncpus={order.cpus or order.ranks}", f"mpiprocs={order.ranks}"]
    if profile.gpu_resource != "":
        parts.append(f"{profile.gpu_resource or 'ngpus'}={order.gpus}")
    if order.memory_bytes:
        parts.append(f"mem={math.ceil(order.memory_bytes / MIB)}mb")
    if profile.model_key or len(profile.models) == 1:
        model = order.only_one(order.narrow(order.offers()))
        if profile.model_key and (
            model := model or (None if profile.models else order.named_model())
        ):
            parts.append(f"{profile.model_key}={model}")
    if profile.chunk:
        if not profile.chunk.isprintable() or " " in profile.chunk:
            raise order.refuse("the profile's chunk", "Write it like system=polaris:scratch=10gb")
        parts.append(profile.chunk)
    return ":".join(parts)
