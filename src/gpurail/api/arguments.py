"""What callers may pass, as the rest of gpurail takes it."""

import logging
import os
from collections.abc import Sequence

from gpurail.base.errors import InputError
from gpurail.placement.request import Request

Path = str | os.PathLike[str]
Machines = Path | Sequence[Path]  # several files about one machine merge
log = logging.getLogger("gpurail")


def as_words(command: Sequence[Path]) -> list[str]:
    if isinstance(command, str) or not command:
        raise InputError("give the command as a list of words, such as ['python', 'train.py'].")
    return [os.fspath(word) for word in command]


def as_text(path: Path | None) -> str | None:
    return None if path is None else os.fspath(path)


def machine_names(machine: Machines | None) -> tuple[str, ...] | None:
    if machine is None:
        return None
    names = [machine] if isinstance(machine, str | os.PathLike) else machine
    return tuple(os.fspath(name) for name in names)


def checked(request: Request | None) -> Request:
    if request is not None and not isinstance(request, Request):
        raise InputError(f"expected a Request, such as gpurail.Request(gpus=2), not {request!r}.")
    return request or Request()
