"""What each team of this machine's shared queue has used."""

from gpurail.base.config import Settings, has_shared_queue
from gpurail.broker.team_use import TeamUse


def teams(settings: Settings, since: float | None, until: float | None) -> tuple[TeamUse, ...]:
    if not has_shared_queue(settings):
        return ()
    from gpurail.schedulers import local

    return tuple(local.teams(settings, since, until))
