"""`gpurail meter`: leaves a meter on each of the job's nodes, and returns once they have begun."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from msgspec.structs import replace

from gpurail.base import procfs
from gpurail.base.errors import GpurailError
from gpurail.base.files import from_json, to_json
from gpurail.base.host import node_name, own_module, user_name
from gpurail.base.jobid import STANDALONE, JobId
from gpurail.base.text import digest, storable
from gpurail.launch import engines, nodes
from gpurail.launch.engines import EngineJob
from gpurail.launch.nodes import Start
from gpurail.launch.parent import inherit
from gpurail.placement.variables import VISIBILITY_VARIABLES
from gpurail.schedulers.commands import SchedulerError
from gpurail.schedulers.pbs import qstat
from gpurail.schedulers.slurm import lookup
from gpurail.schedulers.slurm.sacct_query import METER_STEP
from gpurail.usage.meter import Warn
from gpurail.whole_job.node import MARK, Answer, Orders
from gpurail.whole_job.watch import Source, Subject

_PATIENCE_S = 30.0
_SHARES_GPUS_BETWEEN_STEPS = (22, 5)  # before, a side step would keep the job's own steps waiting


class Metered(NamedTuple):
    """`gpus` counts those that are now being metered, by node."""

    job: str
    gpus: dict[str, int]


def meter_job(source: Source, caller: int, warn: Warn) -> Metered:
    """Outside a batch job, the job is `caller`, a process. Whatever fails is only a warning."""
    if sys.platform != "linux":
        raise GpurailError("`gpurail meter` needs Linux. Try: gpurail run -- COMMAND")
    environ = dict(os.environ)
    engine = engines.detect(environ, node_name())
    birth = procfs.birth((engine and engines.script(engine, caller)) or caller)
    orders = Orders(subject=_subject(engine, environ, birth), source=source, birth=birth)
    starts = None
    if engine and engine.job.engine == "slurm":
        starts = _in_steps(orders, environ, warn)
    elif engine and engine.job.engine == "pbs" and source == "dcgm":
        orders = replace(
            orders, subject=replace(orders.subject, limit_s=qstat.limit_s(engine.job.native))
        )
    if starts is None and engine and not engine.grants:
        warn(f"job {engine.job.native} was granted no GPU here, so there is nothing to meter")
        starts = []
    if starts is None:
        here = Start((node_name(),), _command(orders), environ)
        starts = [*_on_other_nodes(orders, engine, environ, warn), here]
    return Metered(str(orders.subject.job), _launch(starts, warn))


def _subject(engine: EngineJob | None, environ: Mapping[str, str], birth: str) -> Subject:
    user = storable(user_name())
    if not engine:
        parent = inherit(environ, None, node_name())[0]
        own = JobId(STANDALONE, node_name(), digest(node_name(), birth)[:8])
        return Subject(job=parent.job or own, user=user)
    return Subject(
        job=engine.job,
        user=user,
        attempt=engine.attempt,
        account=engine.account,
        partition=engine.partition,
        name=engine.name,
    )


def _command(orders: Orders) -> tuple[str, ...]:
    return *own_module("gpurail.whole_job.node"), to_json(orders).decode()


def _in_steps(orders: Orders, environ: Mapping[str, str], warn: Warn) -> list[Start] | None:
    """On this node too: Slurm warns a step of the end, but kills what a script has left."""
    job = orders.subject.job
    try:
        if (version := lookup.version()) < _SHARES_GPUS_BETWEEN_STEPS:
            raise SchedulerError("Slurm before 22.05 cannot share GPUs between steps")
        parts = lookup.components(job.native, heterogeneous="SLURM_HET_SIZE" in environ)
    except SchedulerError as error:
        warn(f"{error}, so only this node is metered")
        return None
    starts = []
    for number, part in enumerate(parts):
        subject = replace(orders.subject, job=replace(job, native=part.id), limit_s=part.limit_s)
        command = _command(replace(orders, subject=subject, birth=None))
        names = [f"--jobid={parts[0].id}", f"--job-name={METER_STEP}", "--cpus-per-task=1"]
        if len(parts) > 1:
            names.append(f"--het-group={number}")
        starts += nodes.side_steps(version, names, part.gpus, command, environ)
    if not starts:
        warn(f"job {job.native} holds no GPU of its own, so there is nothing to meter")
    return starts


def _on_other_nodes(
    orders: Orders, engine: EngineJob | None, environ: Mapping[str, str], warn: Warn
) -> list[Start]:
    if not engine or engine.job.engine == "slurm":
        return []
    others = [node for node in dict.fromkeys(engine.nodes) if node.partition(".")[0] != node_name()]
    shell = nodes.remote_shell(engine.job.engine)
    is_shared = engine.gpu_indices or any(environ.get(name) for name in VISIBILITY_VARIABLES)
    if others and (not shell or (shell == "ssh" and is_shared)):
        # ssh would show the neighbours' GPUs too.
        warn(f"{engine.job.engine}'s remote shell is not on PATH, so only this node is metered")
        return []
    command = _command(replace(orders, birth=None, lifeline=shell == "ssh"))
    return [nodes.on_node(shell or "", node, command, environ) for node in others]


def _launch(starts: Sequence[Start], warn: Warn) -> dict[str, int]:
    """The last one holds the others' standard input open, so they see it end."""
    far_end, near_end = os.pipe()
    # A file, since a launcher goes on writing after this process has ended.
    with tempfile.TemporaryFile("a+b") as output:
        processes = []
        for start in starts:
            is_last = start is starts[-1]
            try:
                process = subprocess.Popen(
                    start.command,
                    stdin=subprocess.DEVNULL if is_last or start.command[0] == "srun" else far_end,
                    stdout=output,
                    stderr=output,
                    env=start.environ,
                    pass_fds=([near_end] if is_last else []),
                    start_new_session=True,
                )
                processes.append(process)
            except OSError as error:
                output.write(f"cannot start {start.command[0]}: {error.strerror}\n".encode())
                output.flush()
        os.close(far_end)
        os.close(near_end)
        expected = [node for start in starts for node in start.nodes]
        answers, chatter = _answers(output, len(expected), processes)
    if len(answers) == len(expected) and starts and starts[0].command[0] == "srun":
        for process in (each for each in processes if each.poll() is None):
            nodes.let_go(process)
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        processes.clear()  # they are meant to outlive this call
    _tell_troubles(answers, expected, chatter, warn)
    return {answer.node: answer.gpus for answer in answers if answer.gpus}


def _answers(
    output: IO[bytes], count: int, processes: Sequence[subprocess.Popen[bytes]]
) -> tuple[list[Answer], list[str]]:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        running = sum(process.poll() is None for process in processes)
        *lines, _ = os.pread(output.fileno(), 16 << 20, 0).decode(errors="replace").split("\n")
        answers = [from_json(line.partition(MARK)[2], Answer) for line in lines if MARK in line]
        # Each remote shell serves one node, so those that have ended will not answer any more.
        is_done = not running or (
            len(processes) == count and sum(a.gpus > 0 for a in answers) >= running
        )
        if len(answers) >= count or is_done or time.monotonic() > deadline:
            return answers, [line for line in lines if line.strip() and MARK not in line]
        time.sleep(0.02)


def _tell_troubles(
    answers: Sequence[Answer], expected: Sequence[str], chatter: Sequence[str], warn: Warn
) -> None:
    troubles: dict[str, list[str]] = {}
    for answer in answers:
        for warning in answer.warnings:
            troubles.setdefault(warning, []).append(answer.node)
    if len(answers) < len(expected):
        heard = {name for answer in answers for name in (answer.node, answer.alias)}
        cause = chatter[-1].strip()[:200] if chatter else f"no answer in {_PATIENCE_S:g} s"
        silent = [node for node in expected if not {node, node.partition(".")[0]} & heard]
        troubles[f"the meter has not started ({cause})"] = silent
    for trouble, where in troubles.items():
        more = f" and {len(where) - 3} more" if len(where) > 3 else ""
        warn(f"on {', '.join(sorted(where)[:3])}{more}: {trouble}")
