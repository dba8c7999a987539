"""Whether a meter, a broker and a runner grow, over a month on a hurried clock."""

import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import gpurail
from bench.cost import Footprint, footprint
from bench.verdict import verdict
from gpurail.base import procfs
from tests.helpers import end_detached, eventually, own_processes
from tests.stand_in.machines import JOB, Node

DAYS, SETTLED_DAY, JOBS_AN_HOUR = 30, 5, 20
HURRIED = (sys.executable, "-m", "bench.hurried")
BUSY_UNTIL_TOLD = ("sh", "-c", '"$@" busy:9999 & read -r _; kill $!', "sh", *JOB)


def run(node: Node) -> None:
    print(f"A simulated month: day {DAYS} against day {SETTLED_DAY}")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GPURAIL_HOME=folder, GPURAIL_CLAIM_SCOPE=uuid.uuid4().hex[:12]),
    ):
        _judge("meter", _meter())
        brokers, runners = _queue()
        _judge("broker", brokers)
        _judge("runner", runners)


def _meter() -> list[Footprint]:
    words = (*HURRIED, "meter", str(DAYS), "run", "-q", "--gpus=1", "--", *BUSY_UNTIL_TOLD)
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as meter:
        days = [Footprint(*map(int, meter.stdout.readline().split())) for _ in range(DAYS)]
    (job,) = gpurail.report().jobs
    print(f"  the meter saw {job.busy_hours:.0f} busy hours of {job.gpu_hours:.0f}")
    return days


def _queue() -> tuple[list[Footprint], list[Footprint]]:
    logging.getLogger("gpurail").setLevel(logging.ERROR)
    dice, brokers, runners = random.Random(1), [], []
    broker = subprocess.Popen((*HURRIED, "broker"), stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: any(Path(os.environ["GPURAIL_HOME"]).glob("queue/*/queue.sqlite")))
        for _ in range(DAYS):
            for _ in range(24):
                _an_hour(dice)
                broker.send_signal(signal.SIGUSR1)
            time.sleep(1.5)  # until the spare keepers have left
            brokers.append(footprint(broker.pid))
            runners.append(footprint(_runner()))
    finally:
        end_detached()
        broker.wait()
    print(f"  the queue took {DAYS * 24 * JOBS_AN_HOUR:,} jobs, each in a submission of its own")
    return brokers, runners


def _runner() -> int:
    """Keepers are its children, and have the same command line."""
    alike = {pid for pid, line in own_processes().items() if "broker.runner" in line}
    (runner,) = (pid for pid in alike if int(procfs.status(pid, "PPid")) not in alike)
    return runner


def _an_hour(dice: random.Random) -> None:
    """Jobs that succeed, fail, follow another or are cancelled. No two ask for the same."""
    ids: list[str] = []
    for _ in range(JOBS_AN_HOUR):
        request = gpurail.Request(
            gpus=dice.choice((0.5, 1, 1, 2, 4)), require=f"memory >= {dice.randrange(1, 9999)}MiB"
        )
        command = dice.choice((["true"], ["true"], ["false"]))
        ids.append(gpurail.submit(command, request, after=ids[-1:] * (dice.random() < 0.2)))
    gpurail.cancel(ids[-1])
    gpurail.jobs(*ids)
    gpurail.wait(*ids)


def _judge(name: str, days: Sequence[Footprint]) -> None:
    # The least of three days, since a job's last files may still be open at any one look.
    spans = days[SETTLED_DAY - 3 : SETTLED_DAY], days[-3:]
    first, last = (Footprint(*map(min, zip(*each, strict=True))) for each in spans)
    print(f"  {name}: from {first} to {last}")
    verdict("  growth in memory", 100 * (last.memory_bytes / first.memory_bytes - 1), 5, "%")
    verdict("  more open files", last.files - first.files, 1, "")
