"""The process that `gpurail meter` leaves on each node: `python -m gpurail.whole_job.node ORDERS`.

It prints one `Answer` once it has begun, and nothing after that, since nobody is left to read it.
"""

import contextlib
import os
import select
import signal
import sys
import tempfile
from collections.abc import Callable

import msgspec

from gpurail.base import procfs, sockets
from gpurail.base.config import Settings, load_settings
from gpurail.base.errors import GpurailError
from gpurail.base.files import from_json, to_json
from gpurail.base.host import node_name, user_id
from gpurail.base.text import digest
from gpurail.devices import dcgm
from gpurail.launch.situation import survey
from gpurail.whole_job.watch import Source, Subject, Watch, first_record

MARK = "gpurail-meter-answer "
_TICK_S = 0.25


class Orders(msgspec.Struct, frozen=True, kw_only=True):
    """It ends on SIGTERM, when the process with that `birth` has, or when its `lifeline` closes."""

    subject: Subject
    source: Source = "nvml"
    birth: str | None = None
    lifeline: bool = False  # standard input


class Answer(msgspec.Struct, frozen=True):
    node: str
    alias: str | None
    gpus: int
    warnings: list[str]


def main() -> None:
    orders = from_json(sys.argv[1], Orders)
    has_ended = _ending(orders)
    warnings: list[str] = []
    with contextlib.ExitStack() as stack:
        try:
            gpus = _begin(orders, stack, warnings)
        except GpurailError as error:
            gpus, warnings = 0, [str(error).rstrip(".")]
        _answer(Answer(node_name(), os.environ.get("SLURMD_NODENAME"), gpus, warnings))
        while gpus and not has_ended():
            pass


def _begin(orders: Orders, stack: contextlib.ExitStack, warnings: list[str]) -> int:
    settings, subject = load_settings(), orders.subject
    name = f"{settings.claim_scope}/whole-job/{user_id()}/{digest(subject.job)}"
    if not (only := sockets.hold(name)):
        raise GpurailError("this job has a meter already, and needs no second one")
    stack.enter_context(only)
    situation = survey(settings, os.environ)
    machine, gpus = situation.topology.machine, situation.gpus(situation.allocation.gpus)
    if not gpus:
        raise GpurailError(next(iter(machine.problems), "the job can see no GPU there"))
    _check_ledger(settings)
    session = None
    if orders.source == "dcgm" and machine.is_live:
        try:
            session = dcgm.Session([gpu.id for gpu in gpus], subject.limit_s, warnings.append)
            stack.callback(session.close)
        except dcgm.DcgmError as error:
            warnings.append(f"{error}, so the driver is read directly")
    record = first_record(subject, machine, "meter", os.environ.get("SLURMD_NODENAME"))
    stack.callback(Watch(record, machine, gpus, settings, warnings.append, session).finish)
    return len(gpus)


def _check_ledger(settings: Settings) -> None:
    try:
        os.makedirs(settings.ledger, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.ledger).close()
    except OSError as error:
        raise GpurailError(
            f"cannot keep this job's record in {settings.ledger}: {error.strerror}. "
            "Set GPURAIL_HOME to a folder that you may write to"
        ) from None


def _ending(orders: Orders) -> Callable[[], bool]:
    """Gives a function that waits a while, and tells whether the job has ended."""
    woken, wake = os.pipe()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: os.write(wake, b"."))
    # `scancel --signal` and `sbatch --signal` reach every step, to ask for a checkpoint.
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU):
        signal.signal(number, signal.SIG_IGN)
    watched = [woken, *([0] if orders.lifeline else [])]

    def has_ended() -> bool:
        is_told = select.select(watched, [], [], _TICK_S if orders.birth else None)[0]
        return bool(is_told or (orders.birth and not procfs.is_alive(orders.birth)))

    return has_ended


def _answer(answer: Answer) -> None:
    with contextlib.suppress(OSError):
        os.write(1, MARK.encode() + to_json(answer) + b"\n")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


if __name__ == "__main__":
    main()
