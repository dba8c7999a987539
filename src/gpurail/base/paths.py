"""Where gpurail keeps a user's files. `GPURAIL_HOME` moves them all."""

import os
from collections.abc import Mapping


def state_dir(environ: Mapping[str, str]) -> str:
    return _user_dir(environ, "XDG_STATE_HOME", "~/.local/state")


def user_config(environ: Mapping[str, str]) -> str:
    return os.path.join(_user_dir(environ, "XDG_CONFIG_HOME", "~/.config"), "config.toml")


def site_config(environ: Mapping[str, str]) -> str:
    return environ.get("GPURAIL_SITE_CONFIG") or "/etc/gpurail/config.toml"


def absolute_if_there(name: str) -> str:
    """For a machine, which is a file or a name in the catalog."""
    return os.path.abspath(name) if os.path.exists(name) else name


def _user_dir(environ: Mapping[str, str], variable: str, default: str) -> str:
    chosen = environ.get("GPURAIL_HOME") or os.path.join(
        environ.get(variable) or default, "gpurail"
    )
    return os.path.abspath(os.path.expanduser(chosen))
