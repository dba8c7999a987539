"""The public functions. Each does what the command of its name does. Warnings go to `logging`."""

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from gpurail.base.config import Bind, Visible, load_settings
from gpurail.base.errors import CommandError, GpurailError, InputError, PlacementError, shell_status
from gpurail.base.progress import Progress
from gpurail.broker.messages import Listed as QueuedJob
from gpurail.checks import cluster
from gpurail.checks.doctor import Diagnosis, diagnose
from gpurail.checks.finding import Subject
from gpurail.launch import in_process
from gpurail.launch.command import locate
from gpurail.launch.plan import make_plan
from gpurail.launch.run import warnings
from gpurail.launch.situation import survey
from gpurail.placement.binding import Binding, Placement
from gpurail.placement.request import Request, as_flags, parse, texts
from gpurail.reporting.collect import build_report
from gpurail.reporting.live import Lookout, Now
from gpurail.reporting.merge import merge
from gpurail.reporting.model import Job, Report
from gpurail.reporting.query import Moment, make_query
from gpurail.schedulers import engine
from gpurail.schedulers.directory import Directory
from gpurail.schedulers.spec import JobSpec, parse_limit, with_defaults
from gpurail.topology.load import read_topology
from gpurail.topology.pairing import Topology
from gpurail.usage.record import Record
from gpurail.whole_job import start
from gpurail.whole_job.watch import Source
from gpurail.workspace import environment, lab
from gpurail.workspace.environment import Environment
from gpurail.workspace.lab import Lab
from gpurail.workspace.recipe import Installer

__all__ = [
    "Binding",
    "CommandError",
    "Diagnosis",
    "Environment",
    "GpurailError",
    "InputError",
    "Job",
    "Lab",
    "Metering",
    "Now",
    "Placement",
    "PlacementError",
    "QueuedJob",
    "Report",
    "Request",
    "Topology",
    "bind",
    "cancel",
    "doctor",
    "env_create",
    "jobs",
    "lab_down",
    "lab_up",
    "logs",
    "meter",
    "meter_job",
    "place",
    "report",
    "run",
    "submit",
    "top",
    "topo",
    "wait",
]

_Path = str | os.PathLike[str]
_Machine = _Path | Sequence[_Path]  # several files about one machine merge
_log = logging.getLogger("gpurail")


class Metering:
    """What `meter` yields."""

    def __init__(self) -> None:
        self._record: Record | None = None

    @property
    def job(self) -> Job:
        """The block's figures, once it has ended."""
        if self._record is None:
            raise GpurailError("the block is still being metered. Read .job after it.")
        return merge([self._record], self._record.end)


def topo(machine: _Machine | None = None, *, sysfs: _Path | None = None) -> Topology:
    """This machine's GPUs, NICs and rails, or those of a catalog name or a file."""
    settings = load_settings(machine=_names(machine), sysfs=_text(sysfs))
    return read_topology(settings, thorough=True)


def doctor(*scripts: _Path, machine: _Machine | None = None, on: str | None = None) -> Diagnosis:
    """What is wrong with the machine, its software and these job scripts, or with a cluster."""
    settings = load_settings(machine=_names(machine))
    if on and (scripts or machine):
        raise InputError("`on` checks a cluster alone. Leave out the scripts and the machine.")
    if on:
        return cluster.diagnose(engine.choose(on, settings), settings.scheduler_seconds)
    subject = Subject(read_topology(settings, thorough=True), os.environ, settings.sysfs)
    return diagnose(subject, [os.fspath(script) for script in scripts])


def place(
    request: Request | None = None,
    *,
    ranks: int | None = None,
    machine: _Machine | None = None,
    visible: Visible | None = None,
    bind: Bind | None = None,
    uuids: bool | None = None,
) -> Placement:
    """What `run` would do now. It claims nothing, and changes nothing."""
    settings = load_settings(machine=_names(machine), visible=visible, bind=bind, uuids=uuids)
    situation = survey(settings, os.environ)
    return make_plan(situation, _checked(request), ranks, claim=False).placement


def bind(
    request: Request | None = None,
    *,
    machine: _Machine | None = None,
    visible: Visible | None = None,
    bind: Bind | None = None,
    uuids: bool | None = None,
) -> Binding:
    """Claims GPUs until this process ends, and binds it to them. Call it before CUDA starts.

    Under a launcher, every rank calls it and gets its own rail.
    """
    settings = load_settings(machine=_names(machine), visible=visible, bind=bind, uuids=uuids)
    plan = make_plan(survey(settings, os.environ), _checked(request), None, claim=True)
    for warning in warnings(plan):
        _log.warning(warning)
    return in_process.bind(plan, _log.warning)


@contextlib.contextmanager
def meter(
    gpu_ids: str | Sequence[int | str] = (), *, machine: _Machine | None = None
) -> Iterator[Metering]:
    """Meters a `with` block: by default on this rank's GPUs, or else on all that it can see.

    The record goes to the ledger, unless an enclosing `gpurail run` keeps one already.
    """
    situation = survey(load_settings(machine=_names(machine)), os.environ)
    block = in_process.Block(situation, Request(gpu_ids=gpu_ids), _log.warning)
    metering, status = Metering(), 1
    try:
        yield metering
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise
    finally:
        metering._record = block.finish(status)


def meter_job(*, source: Source = "nvml") -> dict[str, int]:
    """Does what the command `gpurail meter` does, and gives the count of GPUs on each node.

    Outside a batch job, the meter ends with this process.
    """
    if source not in ("nvml", "dcgm"):
        raise InputError(f"source must be 'nvml' or 'dcgm', not {source!r}.")
    return start.meter_job(source, os.getpid(), _log.warning).gpus


def top(machine: _Machine | None = None) -> Now:
    """Each of this machine's rails now: who holds it, its use, and how long it has idled."""
    with Lookout(load_settings(machine=_names(machine))) as lookout:
        return lookout.settled_look()


def report(
    *files: _Path,
    job: str | None = None,
    since: Moment = None,
    until: Moment = None,
    user: str | Sequence[str] = (),
    account: str | Sequence[str] = (),
    by: str | None = None,
    gpus_per_node: int | None = None,
) -> Report:
    """The jobs that the ledger and the scheduler know, or those in these files and folders."""
    settings = load_settings(gpus_per_node=gpus_per_node)
    query = make_query(job, since, until, user, account)
    return build_report([os.fspath(file) for file in files], settings, query, by)


def run(
    command: Sequence[_Path],
    request: Request | None = None,
    *,
    ranks: int | None = None,
    machine: _Machine | None = None,
    visible: Visible | None = None,
    bind: Bind | None = None,
    uuids: bool | None = None,
    quiet: bool = False,
    wait: bool = False,
) -> int:
    """Runs a command as `gpurail run` does, and gives its exit status as a shell would."""
    words, request = _words(command), _checked(request)
    locate(words, os.environ)
    if not (wait or parse(request).fraction):
        place(request, ranks=ranks, machine=machine, visible=visible, bind=bind, uuids=uuids)
    options = {"ranks": ranks, "visible": visible, "bind": bind}
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += [f"--machine={name}" for name in _names(machine) or ()]
    flags += ["--wait"] * wait
    flags += ["--quiet"] * quiet + ([] if uuids is None else ["--uuids" if uuids else "--no-uuids"])
    # In a process of its own, since supervising a job means taking over the signals.
    own = [sys.executable, "-P", "-m", "gpurail", "run", *as_flags(request), *flags]
    return shell_status(subprocess.run([*own, "--", *words], check=False).returncode)


def submit(
    command: Sequence[_Path],
    request: Request | None = None,
    *,
    ranks: int | None = None,
    name: str | None = None,
    time: str | float | None = None,
    priority: int = 0,
    retries: int = 0,
    after: str | Sequence[str] = (),
    account: str | None = None,
    preemptible: bool = False,
    elastic: bool = False,
    on: str | None = None,
    nodes: int = 1,
    queue: str | None = None,
    qos: str | None = None,
    image: str | None = None,
    env: Mapping[str, str] | None = None,
    options: str | Sequence[str] = (),
    bare: bool = False,
    dry_run: bool = False,
) -> str:
    """Queues a list of words, and gives the job's id: with `dry_run`, its script or manifest."""
    settings = load_settings()
    spec = JobSpec(
        commands=[_words(command)],
        directory=os.getcwd(),
        environ=dict(os.environ),
        request=_checked(request),
        ranks=ranks,
        name=name,
        account=account,
        limit_s=parse_limit(time),
        priority=priority,
        retries=retries,
        after=tuple(texts(after)),
        preemptible=preemptible,
        elastic=elastic,
        nodes=nodes,
        queue=queue,
        qos=qos,
        image=image,
        variables=dict(env or {}),
        options=tuple(texts(options)),
        bare=bare,
    )
    profile = engine.choose(on, settings)
    chosen, spec = engine.connect(profile, settings), with_defaults(spec, profile, settings)
    return chosen.describe(spec, _log.warning) if dry_run else chosen.submit(spec, _log.warning)[0]


def jobs(*ids: str, on: str | None = None) -> tuple[QueuedJob, ...]:
    """These jobs, or else all yours, with all that are in this machine's queue."""
    return tuple(_directory(on).jobs(ids))


def logs(id: str, *, follow: bool = False) -> str:
    """A queued job's output and errors: so far, or with `follow` once it has ended."""
    return b"".join(_directory().logs(id, follow=follow)).decode(errors="replace")


def wait(*ids: str, on: str | None = None) -> int:
    """For these jobs, or all yours. Gives the exit status of the first that did not succeed."""
    return engine.exit_status(_directory(on).wait(ids))


def cancel(id: str, *more: str) -> None:
    _directory().cancel((id, *more))


def env_create(
    path: _Path,
    *packages: str,
    installer: Installer | None = None,
    rapids: str | None = None,
    cuda: str | None = None,
    python: str | None = None,
    modules: str | Sequence[str] = (),
    module_paths: str | Sequence[str] = (),
    name: str | None = None,
    dry_run: bool = False,
) -> Environment:
    """Makes a RAPIDS environment and its kernel, or brings them up to date."""
    versions = {"rapids": rapids, "cuda": cuda, "python": python}
    wishes: dict[str, object] = {key: str(each) for key, each in versions.items() if each}
    wishes |= {"installer": installer, "kernel": name, "packages": packages}
    wishes |= {"modules": tuple(texts(modules)), "module_paths": tuple(texts(module_paths))}
    plan = environment.plan(os.fspath(path), wishes, load_settings(), _log.warning)
    if not dry_run:
        environment.create(plan, _log.info)
    return plan.result


def lab_up(
    host: str | None = None,
    *,
    env: _Path | None = None,
    job: str | None = None,
    dir: _Path | None = None,
    port: int | None = None,
    name: str | None = None,
    ssh_config: _Path | None = None,
    jump: str | None = None,
    timeout: float = 120,
    on: str | None = None,
    request: Request | None = None,
    nodes: int | None = None,
    time: str | float | None = None,
    queue: str | None = None,
    qos: str | None = None,
    account: str | None = None,
    options: str | Sequence[str] = (),
) -> Lab:
    """Starts or rejoins JupyterLab on `host`, and forwards a port to it. It opens no browser."""
    way = lab.Way(host, name, _text(ssh_config), jump, timeout)
    values: dict[str, object] = {"on": on, "nodes": nodes, "time": time, "queue": queue, "qos": qos}
    values |= {"account": account, "option": tuple(texts(options))}
    wanted = lab.allocation(_checked(request), values, Progress())
    if wanted and job:
        raise InputError("`on` gets a new job, and `job` names one that runs. Give one of them.")
    return lab.up(way, _text(env), str(job) if job else wanted, _text(dir), port, _log.warning)


def lab_down(host: str | None = None, *, name: str | None = None, forget: bool = False) -> None:
    """Stops that JupyterLab, and closes the tunnel."""
    lab.down(lab.Way(host, name), _log.info, forget=forget)


def _directory(on: str | None = None) -> Directory:
    return Directory(load_settings(), on, _log.info)


def _words(command: Sequence[_Path]) -> list[str]:
    if isinstance(command, str) or not command:
        raise InputError("give the command as a list of words, such as ['python', 'train.py'].")
    return [os.fspath(word) for word in command]


def _text(path: _Path | None) -> str | None:
    return None if path is None else os.fspath(path)


def _names(machine: _Machine | None) -> tuple[str, ...] | None:
    if machine is None:
        return None
    names = [machine] if isinstance(machine, str | os.PathLike) else machine
    return tuple(os.fspath(name) for name in names)


def _checked(request: Request | None) -> Request:
    if request is not None and not isinstance(request, Request):
        raise InputError(f"expected a Request, such as gpurail.Request(gpus=2), not {request!r}.")
    return request or Request()
