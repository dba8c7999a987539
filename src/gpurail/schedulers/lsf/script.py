"""An order as a bsub script."""

import math
from collections.abc import Sequence

from gpurail.base.units import MIB
from gpurail.schedulers import batch
from gpurail.schedulers.order import Order


def write(order: Order, after: Sequence[str]) -> str:
    """A slot is a core, and LSF counts GPUs for each host."""
    spec, slots = order.spec, max(order.cpus or 1, order.ranks)
    lines = [f"-J {order.plain_name('A-Za-z0-9_.+-', 200)}", f"-n {slots * spec.nodes}"]
    needs = f"span[ptile={slots}]"
    if order.memory_bytes:
        needs += f" rusage[mem={math.ceil(order.memory_bytes / MIB)}MB/host]"
    lines += [f'-R "{needs}"', f'-gpu "{_gpus(order)}"']
    if minutes := order.minutes():
        lines.append(f"-W {minutes // 60}:{minutes % 60:02}")
    for letter, flag, value in (("q", "--queue", spec.queue), ("P", "--account", spec.account)):
        lines += [f"-{letter} {order.word(flag, value)}"] if value else []
    if after:
        done = " && ".join(f"done({order.word('--after', each)})" for each in after)
        lines += [f'-w "{done}"', "-ti"]
    if spec.priority:
        order.drop("--priority")
    lines = batch.unless_given(order, lines, "-R")
    return batch.script(order, "#BSUB", lines, batch.through_launcher(order, ("blaunch",)))


def _gpus(order: Order) -> str:
    """Left to itself, LSF would share them with other jobs."""
    if order.fraction:
        raise order.refuse("a fraction of a GPU", "Ask for --gpu-memory SIZE without --gpus")
    parts = [
        f"num={order.gpus}",
        "mode=shared",
        f"j_exclusive={'no' if order.part_bytes else 'yes'}",
    ]
    offers = order.offers()
    model = order.only_one(order.narrow(offers)) if offers else (order.named_model() or "").upper()
    parts += [f"gmodel={model}"] if model else []
    parts += [f"gvendor={order.vendor}"] if order.vendor else []
    sizes = [
        rule
        for rule in order.requirements
        if rule.attribute in ("memory", "free_memory") and rule.operator in (">=", ">")
    ]
    if sizes:
        parts.append(f"gmem={math.ceil(max(rule.values[0] for rule in sizes) / MIB)}M")
    order.unsettled = [
        rule
        for rule in order.unsettled
        if rule not in sizes and (rule.attribute, rule.operator) != ("vendor", "=")
    ]
    return ":".join(parts)
