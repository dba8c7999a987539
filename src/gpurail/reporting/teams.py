"""What each team of this machine's shared queue has used, and which GPUs it holds back."""

from typing import NamedTuple

from gpurail.base.config import Settings, has_shared_queue
from gpurail.broker.team_use import TeamUse


class Survey(NamedTuple):
    teams: tuple[TeamUse, ...] = ()
    drained: tuple[str, ...] = ()  # labels


def survey(settings: Settings, since: float | None, until: float | None) -> Survey:
    if not has_shared_queue(settings):
        return Survey()
    from gpurail.schedulers import local

    reply = local.survey(settings, since, until)
    return Survey(reply.teams, reply.drained)
