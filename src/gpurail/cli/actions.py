"""Commands that have actions, such as `gpurail site check`."""

from collections.abc import Mapping, Sequence

from gpurail.base.errors import InputError, suggest
from gpurail.cli.output import emit


def choose(
    command: str, purpose: str, actions: Mapping[str, str], arguments: Sequence[str]
) -> str | None:
    """None once it has printed the help."""
    name = arguments[0] if arguments else "--help"
    if name in ("--help", "-h"):
        listing = "".join(f"  {action:12}{about}\n" for action, about in actions.items())
        emit(
            f"usage: gpurail {command} ACTION [options]\n\n{purpose}\n\n"
            f"{listing}\n`gpurail {command} ACTION --help` lists an action's options.\n"
        )
        return None
    if name not in actions:
        raise InputError(f"unknown action '{name}'. {suggest(name, actions)}")
    return name
