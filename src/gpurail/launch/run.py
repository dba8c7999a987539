"""Running a planned job on this node, from its start to its record."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gpurail.launch import affinity
from gpurail.launch.containers import docker_warning
from gpurail.launch.environment import environments
from gpurail.launch.metering import open_meter
from gpurail.launch.plan import Plan
from gpurail.placement.binding import KEEPING, Binding
from gpurail.usage.meter import Meter, Warn
from gpurail.usage.record import Rank, Record
from gpurail.usage.recorder import Recorder

if sys.platform == "win32":
    from gpurail.launch.processes_windows import Processes
else:
    from gpurail.launch.processes_unix import Processes

_BRIEF_S = 0.1  # less than one of a driver's samples


class Outcome(NamedTuple):
    """`returncode` is negative for death by a signal. A nested run has no record of its own."""

    returncode: int
    record: Record | None
    saved: bool


def run(
    plan: Plan,
    path: str,
    arguments: Sequence[str],
    warn: Warn,
    on_end: Callable[[int], None] | None = None,
    *,
    is_queued: bool = False,
) -> Outcome:
    """Takes over this process's signals and standard streams.

    `on_end` gets the return code before the record is finished, so that a next job need not wait.
    A queued job that is brief is recorded without starting the driver, and so is unmeasured.
    """
    settings, bindings = plan.situation.settings, plan.placement.bindings
    variables = environments(plan, metered=True)
    meter = meter_for(plan, arguments, warn)
    processes = Processes(path, arguments, plan.lease.descriptors, warn)
    start = processes.start_untied if is_queued else processes.start
    for binding, environ in zip(bindings, variables, strict=True):
        pid = start(plan.world_rank(binding), environ, partial(apply, plan, binding, warn))
        if meter:
            meter.watch(plan.world_rank(binding), pid)
    is_brief = is_queued and processes.end_within(_BRIEF_S)
    if not is_brief:
        processes.all_started()
    plan.lease.admit_others()
    recorder = meter and Recorder(meter, settings.ledger, settings, warn)
    if recorder and is_brief:
        recorder.forgo_readings()
    elif recorder:
        recorder.start()
    returncode, exits = processes.wait()
    if on_end:
        plan.lease.release()
        on_end(returncode)
    record = recorder.finish(exits) if recorder else None
    plan.lease.release()
    return Outcome(returncode, record, bool(recorder and recorder.saved))


def apply(plan: Plan, binding: Binding, warn: Warn) -> None:
    """Binds this process's cores and memory."""
    warning = (found := pinning(plan, binding)) and found.apply()
    if warning and (affinity.allowed() or not plan.world_rank(binding)):
        warn(warning)


def pinning(plan: Plan, binding: Binding) -> affinity.Pinning | None:
    """A rehearsal binds only cores that exist here, and no memory."""
    allowed, is_rehearsal = affinity.allowed(), plan.placement.rehearsal
    if binding.cpus is None or (is_rehearsal and allowed and not binding.cpus <= allowed):
        return None
    numa = None if is_rehearsal else binding.numa
    return affinity.Pinning(binding.cpus, numa, bool(plan.situation.parent.gpus))


def warnings(plan: Plan, arguments: Sequence[str] = ()) -> list[str]:
    """Under a launcher, only a node's first rank says what holds for all of them."""
    is_first = plan.situation.seat.rank == 0
    found = list(plan.placement.warnings) if is_first or plan.situation.own_gpu_count else []
    for binding in plan.placement.bindings:
        is_spokesman = is_first and binding is plan.placement.bindings[0]
        found += (w for w in binding.warnings if is_spokesman or not w.startswith(KEEPING))
        found += filter(
            None, [docker_warning(arguments, binding, plan.situation.gpus(binding.gpus))]
        )
    return list(dict.fromkeys(found))


def meter_for(plan: Plan, arguments: Sequence[str], warn: Warn) -> Meter | None:
    """None where a parent gpurail meters already."""
    if plan.situation.parent.metered:
        return None
    ranks = [
        Rank(rank=plan.world_rank(each), gpus=each.gpus, nics=each.nics, cpus=each.cpus)
        for each in plan.placement.bindings
    ]
    identity = plan.lease.terms.job, plan.lease.terms.launch
    return open_meter(plan.situation, identity, arguments, ranks, plan.world_size, warn)
