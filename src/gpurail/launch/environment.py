"""Each rank's whole environment: the user's, the binding, and what nested programs need."""

import os
import socket

from gpurail.base import procfs
from gpurail.base.errors import InputError
from gpurail.launch import launchers, parent
from gpurail.launch.plan import Plan
from gpurail.placement.binding import Binding
from gpurail.placement.variables import VISIBILITY_VARIABLES
from gpurail.usage.processes import JOB_VARIABLE, RANK_VARIABLE

# Below Linux's ephemeral ports, which other connections take at random.
_FIRST_PORT, _PORTS = 20000, 9000


def environments(plan: Plan, *, metered: bool, as_torchrun: bool = True) -> list[dict[str, str]]:
    """One for each binding. `metered` says that this process or a parent meters the job."""
    is_wanted = plan.ranks or plan.situation.settings.torch_env
    meeting = _meeting_point(plan) if is_wanted and as_torchrun else {}
    return [_environment(plan, binding, meeting, metered) for binding in plan.placement.bindings]


def _environment(
    plan: Plan, binding: Binding, meeting: dict[str, str], metered: bool
) -> dict[str, str]:
    situation = plan.situation
    environ = dict(situation.environ)
    bound = {name: value for name, value in binding.environment.items() if value is not None}
    for name in binding.environment.keys() - bound.keys():
        for prefix in ("", *parent.CONTAINER_PREFIXES):
            environ.pop(prefix + name, None)
    # A lone run inside one rank of a job is still that rank.
    is_numbered = plan.ranks or situation.seat.launcher
    rank = plan.world_rank(binding) if is_numbered else situation.parent.rank
    bound |= {JOB_VARIABLE: str(plan.lease.terms.job), RANK_VARIABLE: str(rank)}
    added = bound | _machine_variables(plan)
    if meeting:
        added |= meeting | _torchrun_variables(plan, binding)
    added[parent.VARIABLE] = parent.Parent(
        job=plan.lease.terms.job,
        engine_job=situation.engine.job if situation.engine else None,
        node=situation.node,
        pid=os.getpid(),
        birth=procfs.birth(os.getpid()),
        pid_namespace=parent.pid_namespace(),
        launch=plan.lease.terms.launch,
        rank=rank,
        world_size=plan.world_size,
        gpus=binding.gpus,
        cpus=binding.cpus,
        metered=metered,
        launchers=launchers.marks(environ | added),
        variables=bound,
    ).encoded()
    for name, value in added.items():
        # As outside a container, the user's own NIC or thread setting wins.
        may_differ = name in binding.environment and not _is_gpurails_alone(name)
        users = [environ.get(prefix + name) for prefix in parent.CONTAINER_PREFIXES]
        inside = next(filter(None, users), value) if may_differ else value
        environ |= {prefix + name: inside for prefix in parent.CONTAINER_PREFIXES}
    return environ | added


def _is_gpurails_alone(name: str) -> bool:
    return name in VISIBILITY_VARIABLES or name.startswith(("GPURAIL_", "CUDA_"))


def _machine_variables(plan: Plan) -> dict[str, str]:
    """A nested gpurail must see the same machine, even from another folder."""
    settings = plan.situation.settings
    if names := settings.machines_from_anywhere:
        return {"GPURAIL_MACHINE": os.pathsep.join(names)}
    return {} if settings.sysfs == "/sys" else {"GPURAIL_SYSFS": os.path.abspath(settings.sysfs)}


def _torchrun_variables(plan: Plan, binding: Binding) -> dict[str, str]:
    rank, ranks = plan.world_rank(binding), plan.ranks or plan.situation.seat.size or 1
    values = {
        "LOCAL_RANK": binding.rank,
        "LOCAL_WORLD_SIZE": ranks,
        "RANK": rank,
        "WORLD_SIZE": plan.world_size,
        "GROUP_RANK": rank // ranks,
        "GROUP_WORLD_SIZE": -(-plan.world_size // ranks),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": plan.world_size,
        "TORCHELASTIC_RUN_ID": plan.lease.terms.launch,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in values.items()}


def _meeting_point(plan: Plan) -> dict[str, str]:
    situation = plan.situation
    address, port = situation.environ.get("MASTER_ADDR"), situation.environ.get("MASTER_PORT")
    if situation.seat.world_size == 1:
        return {"MASTER_ADDR": address or "127.0.0.1", "MASTER_PORT": port or _free_port()}
    engine = situation.engine
    if situation.seat.size == situation.seat.world_size:
        address = address or "127.0.0.1"
    if not (address := address or (engine.nodes[0] if engine and engine.nodes else None)):
        raise InputError(
            "ranks on several nodes need to know the first of them. Set MASTER_ADDR to its name."
        )
    seed = situation.seat.token or "0"
    return {
        "MASTER_ADDR": address,
        "MASTER_PORT": port or str(_FIRST_PORT + int(seed, 16) % _PORTS),
    }


def _free_port() -> str:
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return str(probe.getsockname()[1])
    except OSError:  # no loopback here, which matters only if the job uses the port
        return str(_FIRST_PORT)
