"""From a grant to the plan that `run` would make for those GPUs."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpurail.base.jobid import JobId
from gpurail.broker import fractions
from gpurail.broker.messages import Grant
from gpurail.broker.model import WHOLE
from gpurail.launch.engines import EngineJob
from gpurail.launch.plan import Plan, make_plan
from gpurail.launch.situation import Situation
from gpurail.placement.choice import TAKING
from gpurail.placement.request import Request


def within(
    situation: Situation, grant: Grant, account: str | None, command: Sequence[str]
) -> Situation:
    job, share = JobId("local", grant.cluster, str(grant.job)), grant.share / WHOLE
    told = {"GPURAIL_GPU_COUNT": str(len(grant.gpus)), "GPURAIL_ATTEMPT": str(grant.attempt)}
    if share < 1:
        size = situation.gpus(grant.gpus)[0].memory_bytes
        told |= fractions.caps(share, size, command, situation.environ)
        if fractions.has_mps(situation.environ):  # which numbers GPUs in its own way
            situation = replace(situation, settings=replace(situation.settings, uuids=True))
    engine = EngineJob(
        job=job, attempt=grant.attempt - 1, account=grant.team or account, name=grant.name
    )
    allocation = replace(situation.allocation, job=job, gpus=grant.gpus, share=share)
    return replace(
        situation, environ=situation.environ | told, engine=engine, allocation=allocation
    )


def narrowed(request: Request, grant: Grant) -> Request:
    """The broker has seen to the rest."""
    return Request(gpu_ids=grant.gpus, cpus=request.cpus, oversubscribe=request.oversubscribe)


def plan(situation: Situation, request: Request, ranks: int | None, grant: Grant) -> Plan:
    """`situation` is `within` the grant."""
    made = make_plan(situation, narrowed(request, grant), ranks, claim=True)
    # Fractions share a GPU on purpose.
    kept = (w for w in made.placement.warnings if grant.share == WHOLE or not w.startswith(TAKING))
    placement = replace(made.placement, reason="granted by the queue", warnings=tuple(kept))
    return replace(made, placement=placement)
