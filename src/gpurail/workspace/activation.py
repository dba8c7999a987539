"""Bash that enters an environment without conda, and without the user's start-up files."""

import shlex
from collections.abc import Sequence

from gpurail.base.shell import SITE_PROFILE

RUNNER = "bin/gpurail-exec"

# For the environment in `$prefix`.
ACTIVATE = """\
unset PYTHONHOME
export PATH="$prefix/bin:$PATH" CUDA_DEVICE_ORDER=PCI_BUS_ID
if [ -d "$prefix/conda-meta" ]; then
    export CONDA_PREFIX="$prefix"
    for script in "$prefix"/etc/conda/activate.d/*.sh; do
        [ ! -r "$script" ] || . "$script" >&2
    done
elif [ -f "$prefix/pyvenv.cfg" ]; then
    export VIRTUAL_ENV="$prefix"
fi
"""


def runner(prefix: str, modules: Sequence[str], module_paths: Sequence[str]) -> str:
    """A script that runs its arguments in the environment."""
    lines = [f"module use {shlex.quote(each)} >&2\n" for each in module_paths]
    lines += [f"module load {shlex.quote(each)} >&2 || exit\n" for each in modules]
    profile = f"if ! command -v module >/dev/null; then\n{SITE_PROFILE}fi\n" if lines else ""
    return (
        "#!/usr/bin/env bash\n"
        "# Runs a command in this environment. `gpurail env create` writes this file anew.\n"
        f'{profile}{"".join(lines)}prefix={shlex.quote(prefix)}\n{ACTIVATE}exec "$@"\n'
    )
