"""Like jobs that nothing measured, added up before any of them becomes a `Job`.

They are most of a scheduler's history, and totals need only their count and their seconds.
"""

import datetime
from collections.abc import Iterator
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from gpurail.base.memo import Memo
from gpurail.reporting.groups import IN_ORDER
from gpurail.reporting.overlap import EVER, Span
from gpurail.schedulers.history import Attempt

_DAY_S = 86400
_QUARTER_S = 900  # every zone's midnight falls on one


class _Bundle(msgspec.Struct, gc=False):
    first: Attempt
    count: int
    seconds: float


def bundle(
    singles: dict[str, Attempt], window: Span, by: str | None
) -> Iterator[tuple[Attempt, int]]:
    """An attempt for each kind, with its count. Those that need more care stay in `singles`."""
    likeness = attrgetter(
        "user", "account", "partition", "gpus", *(["nodes"] if by == "node" else [])
    )
    day = Memo[float, datetime.date](lambda n: datetime.date.fromtimestamp(n * _QUARTER_S))
    needs_times, by_day = window != EVER or by in IN_ORDER, by in IN_ORDER
    since, until = window
    kinds: dict[object, _Bundle] = {}
    others = {}
    for name, attempt in singles.items():
        start, end, key = attempt.start, attempt.end, likeness(attempt)
        is_plain = not (attempt.jobstats or (attempt.elapsed_s > _DAY_S and attempt.is_runaway))
        if needs_times and is_plain:
            is_plain = start is not None and end is not None and since <= start <= end < until
            if by_day and start and end and is_plain:
                key = key, (first := day[start // _QUARTER_S])
                is_plain = first == day[end // _QUARTER_S]
        if not is_plain:
            others[name] = attempt
        elif like := kinds.get(key):
            like.count += 1
            like.seconds += attempt.elapsed_s
        else:
            kinds[key] = _Bundle(attempt, 1, attempt.elapsed_s)
    singles.clear()
    singles |= others
    for like in kinds.values():
        yield (
            replace(like.first, elapsed_s=like.seconds, state="finished", limit_s=None),
            like.count,
        )
