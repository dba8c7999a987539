"""This machine now: who holds each rail, how it is used, and how long it has idled."""

import contextlib
import re
import time
from collections.abc import Iterable

import msgspec

from gpurail.base import procfs
from gpurail.base.config import Settings
from gpurail.base.cpuset import CpuSet
from gpurail.base.host import node_name, user_name
from gpurail.broker.team_use import TeamUse
from gpurail.devices.facts import GpuProcess, Reading, is_bystander
from gpurail.launch import engines
from gpurail.reporting.teams import survey
from gpurail.topology.load import read_topology
from gpurail.topology.machine import Gpu
from gpurail.usage.beacon import Tenancy, tenancies
from gpurail.usage.sensors import open_sensor
from gpurail.usage.tally import MAX_GAP_S

FORMAT, VERSION = "gpurail-top", 1
_LATEST_S = 1.0  # the time over which samples are averaged
_GPM_S = 0.15
_JOB_IN_CGROUP = re.compile(r"/job_([0-9]+)|/pbs_jobs[^/]*/jobid/([^/\n]+)")


class Holder(msgspec.Struct, frozen=True):
    """`job` is None for a process outside any. `since` is known only where a meter runs."""

    user: str | None
    job: str | None = None
    account: str | None = None
    since: float | None = None
    program: str | None = None


class RailNow(msgspec.Struct, frozen=True, kw_only=True):
    """`idle_s` runs from its last work, else from its job's start, else from the first look."""

    gpu: str
    index: int | None
    model: str | None
    nics: tuple[str, ...]
    cpus: CpuSet | None
    holders: tuple[Holder, ...]
    utilization: float | None
    memory_used_bytes: int | None
    memory_bytes: int | None
    power_w: float | None
    energy_j: float | None  # since the driver started
    idle_s: float | None
    lost: bool


class Now(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    node: str
    time: float
    rehearsal: bool
    rails: tuple[RailNow, ...]
    problems: tuple[str, ...]
    teams: tuple[TeamUse, ...] = ()  # of the shared queue, with their hours of the last day


class Lookout(contextlib.ExitStack):
    """Remembers each GPU's last work from one look to the next."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._scope, self._topology = settings.claim_scope, read_topology(settings)
        machine = self._topology.machine
        self._sensors = {
            gpu.id: open_sensor(gpu, machine, settings.sysfs) for gpu in machine.devices
        }
        for sensor in filter(None, self._sensors.values()):
            self.callback(sensor.close)
        self._watched_since: dict[str, float] = {}
        self._last_work: dict[str, float] = {}
        self._looked = 0.0

    def look(self) -> Now:
        machine, now = self._topology.machine, time.time()
        if now - self._looked > MAX_GAP_S:  # there may have been work in between
            self._watched_since.clear()
        self._looked, told = now, tenancies(self._scope)
        queue = survey(self._settings, now - 86400, None)
        drained = [f"{each} is drained, and gets no new job" for each in queue.drained]
        return Now(
            node=node_name() if machine.is_live else machine.name,
            time=now,
            rehearsal=not machine.is_live,
            rails=tuple(
                self._rail(g, [t for t in told if g.id in t.last_busy], now)
                for g in machine.devices
            ),
            problems=(*machine.problems, *drained),
            teams=queue.teams,
        )

    def settled_look(self) -> Now:
        """For a single look. A MIG instance's use is the difference of two readings."""
        if any(gpu.parent for gpu in self._topology.machine.devices):
            self.look()
            time.sleep(_GPM_S)
        return self.look()

    def _rail(self, gpu: Gpu, told: list[Tenancy], now: float) -> RailNow:
        sensor, rail = self._sensors[gpu.id], self._topology.rail_of(gpu)
        reading = sensor.read(energy=True, processes=True) if sensor else Reading()
        latest = [value for at, value in reading.samples or () if at > now - _LATEST_S]
        utilization = sum(latest) / len(latest) if latest else reading.utilization
        told = [each for each in told if each.by_root] or told
        return RailNow(
            gpu=gpu.id,
            index=gpu.index,
            model=gpu.model,
            nics=rail.nics if rail else (),
            cpus=rail.cpus if rail else None,
            holders=_distinct(map(_metered, told))
            or _distinct(map(_unmetered, reading.process_memory or ())),
            utilization=utilization,
            memory_used_bytes=reading.memory_bytes,
            memory_bytes=gpu.memory_bytes,
            power_w=reading.power_w,
            energy_j=reading.energy_j,
            idle_s=None if utilization is None else self._idle_s(gpu.id, reading, told, now),
            lost=reading.lost,
        )

    def _idle_s(self, gpu: str, reading: Reading, told: list[Tenancy], now: float) -> float:
        samples = reading.samples or []
        work = [at for at, value in samples if value] + ([now] if reading.utilization else [])
        self._last_work[gpu] = max([self._last_work.get(gpu, 0.0), *work])
        watched = self._watched_since.setdefault(gpu, samples[0][0] if samples else now)
        if told:  # a meter has watched since its job began
            watched = max(each.last_busy[gpu] or 0 for each in told) or min(t.start for t in told)
        since = max(watched, self._last_work[gpu])
        return max(0.0, now - since)


def _metered(tenancy: Tenancy) -> Holder:
    return Holder(tenancy.user, str(tenancy.job), tenancy.account, tenancy.start)


def _unmetered(pid: int) -> Holder | None:
    """Another user's variables are private, but the cgroup still names the job."""
    program, uid = procfs.name(pid), procfs.owner(pid)
    if is_bystander(GpuProcess(pid, program), graphics=False):
        return None
    variables = procfs.environment(pid)
    engine = engines.detect({k: v for k, v in variables.items() if not k.endswith("FILE")}, "")
    found = _JOB_IN_CGROUP.search(procfs.cgroups(pid))
    by_cgroup = found and (f"slurm::{found[1]}" if found[1] else f"pbs::{found[2]}")
    user = None if uid is None else user_name(uid)
    return Holder(user, by_cgroup or (str(engine.job) if engine else None), program=program)


def _distinct(holders: Iterable[Holder | None]) -> tuple[Holder, ...]:
    """Of a job's several meters or processes, the first."""
    ordered = sorted(filter(None, holders), key=lambda holder: -(holder.since or 0))
    return tuple({(holder.user, holder.job): holder for holder in ordered}.values())
