"""Environments and JupyterLab."""

import os
from collections.abc import Sequence

from gpurail.api.arguments import Path, as_text, checked, log
from gpurail.base.config import load_settings
from gpurail.base.errors import InputError
from gpurail.base.progress import Progress
from gpurail.placement.request import Request, texts
from gpurail.workspace import environment, lab
from gpurail.workspace.environment import Environment
from gpurail.workspace.lab import Lab
from gpurail.workspace.recipe import Installer


def env_create(
    path: Path,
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
    plan = environment.plan(os.fspath(path), wishes, load_settings(), log.warning)
    if not dry_run:
        environment.create(plan, log.info)
    return plan.result


def lab_up(
    host: str | None = None,
    *,
    env: Path | None = None,
    job: str | None = None,
    dir: Path | None = None,
    port: int | None = None,
    name: str | None = None,
    ssh_config: Path | None = None,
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
    way = lab.Way(host, name, as_text(ssh_config), jump, timeout)
    values: dict[str, object] = {"on": on, "nodes": nodes, "time": time, "queue": queue, "qos": qos}
    values |= {"account": account, "option": tuple(texts(options))}
    wanted = lab.allocation(checked(request), values, Progress())
    if wanted and job:
        raise InputError("`on` gets a new job, and `job` names one that runs. Give one of them.")
    return lab.up(way, as_text(env), str(job) if job else wanted, as_text(dir), port, log.warning)


def lab_down(
    host: str | None = None,
    *,
    name: str | None = None,
    forget: bool = False,
    ssh_config: Path | None = None,
    jump: str | None = None,
    timeout: float = 120,
) -> None:
    """Stops that JupyterLab, and closes the tunnel."""
    lab.down(lab.Way(host, name, as_text(ssh_config), jump, timeout), log.info, forget=forget)
