"""The process that a site's hook leaves on a node: `python -m gpurail.whole_job.site LEDGER SPOOL`.

Its standard input is the job's ticket, a file that the hook deletes when the job ends. The job
is in its variables, which come from the scheduler and never from the user.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from gpurail.base.config import load_settings
from gpurail.base.errors import GpurailError
from gpurail.base.service_log import log
from gpurail.base.text import storable
from gpurail.launch.engines import EngineJob, number
from gpurail.launch.situation import Situation, survey
from gpurail.schedulers.slurm import conf, lookup, shards
from gpurail.topology.machine import Gpu
from gpurail.usage.record import REFRESH_S
from gpurail.whole_job import spool
from gpurail.whole_job.watch import Subject, Watch, first_record

_TICK_S = 0.25
# For an epilog that never comes, the scheduler is asked this often whether the job is still there.
_DOUBT_S = 300
_DELIVERY_PATIENCE_S = 3.0


def main(site_ledger: str, folder: str) -> None:
    os.umask(0o022)
    os.chdir("/")
    told: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: told.append(number))
    environ = os.environ
    settings = replace(load_settings(), ledger=spool.records(folder), machine=None)
    situation = survey(settings, environ)
    if not (engine := situation.engine):
        raise GpurailError("this runs only from the hook that `gpurail site hooks` writes")
    alias = environ.get("SLURMD_NODENAME") or environ.get("GPURAIL_HOOK_NODE")
    machine, gpus = situation.topology.machine, _gpus(situation, engine, alias or situation.node)
    record = first_record(_subject(engine, environ), machine, "site", alias)
    if not gpus:  # the record is kept all the same, for `site check`
        log(problem := next(iter(machine.problems), "the hook cannot tell which GPUs the job has"))
        record = replace(record, note=problem)
    slurm_conf = environ.get("SLURM_CONF", "")
    share = shards.share_of(engine.job.native, alias or "", slurm_conf) if len(gpus) == 1 else 1.0
    watch = Watch(record, machine, gpus, settings, log, share=share)
    courier = _Courier(lambda: spool.deliver(folder, site_ledger, record.id))
    doubt_s = number(environ, "GPURAIL_HOOK_DOUBT_SECONDS") or _DOUBT_S
    due = time.monotonic() + doubt_s
    while os.fstat(0).st_nlink and not told:
        time.sleep(_TICK_S)
        if time.monotonic() > due:
            if _has_ended(engine, environ):
                break
            due = time.monotonic() + doubt_s
    watch.finish()
    courier.finish()


class _Courier:
    """Delivers in a thread of its own, since a file server can hang."""

    def __init__(self, deliver: Callable[[], None]) -> None:
        self._deliver, self._stop = deliver, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._stop.set()
        self._thread.join(_DELIVERY_PATIENCE_S)

    def _run(self) -> None:
        pause, is_last, has_failed = 1.0, False, False
        while not is_last:
            is_last, pause = self._stop.wait(pause), min(2 * pause, REFRESH_S)
            try:
                self._deliver()
            except OSError as error:
                if not has_failed:
                    log(f"records stay in the spool: {error}")
                has_failed = True


def _subject(engine: EngineJob, environ: Mapping[str, str]) -> Subject:
    return Subject(
        job=engine.job,
        user=storable(environ.get("SLURM_JOB_USER") or environ.get("GPURAIL_HOOK_USER", "")),
        attempt=number(environ, "SLURM_JOB_RESTART_COUNT") or 0,
        account=engine.account,
        partition=engine.partition,
        name=engine.name,
    )


def _gpus(situation: Situation, engine: EngineJob, node: str) -> list[Gpu]:
    """A hook is not confined, so it sees the neighbours' GPUs too."""
    devices, environ = situation.topology.machine.devices, situation.environ
    listed = situation.gpus(situation.allocation.gpus) if situation.allocation.limited_by else []
    if engine.job.engine == "pbs":  # without PBS's cgroup hook, only a whole node tells which
        asked = number(environ, "GPURAIL_HOOK_GPUS") or situation.settings.gpus_per_node
        return listed or (list(devices) if asked >= len(devices) else [])
    if len(engine.gpu_indices) == len(devices):
        return list(devices)
    minors = conf.confined_minors(environ.get("SLURM_CONF", ""), node) or []
    wanted = [minor for n, minor in enumerate(minors) if str(n) in engine.gpu_indices]
    by_file = [gpu for gpu in devices if gpu.minor in wanted and not gpu.parent]
    return by_file if by_file and len(by_file) == len(engine.gpu_indices) else listed


def _has_ended(engine: EngineJob, environ: Mapping[str, str]) -> bool:
    if engine.job.engine == "slurm":
        return lookup.has_ended(engine.job.native)
    marker = environ.get("GPURAIL_HOOK_MARKER", "")  # the file in which PBS keeps the job
    return os.path.isdir(os.path.dirname(marker)) and not os.path.exists(marker)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except GpurailError as error:
        sys.exit(str(error))
