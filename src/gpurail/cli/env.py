"""`gpurail env create`."""

import shlex
import typing
from collections.abc import Sequence

from gpurail.base.config import load_settings
from gpurail.cli.actions import choose
from gpurail.cli.options import Parser
from gpurail.cli.output import emit, say, warn
from gpurail.workspace import environment, own_wheel, recipe

ACTIONS = {"create": "make a RAPIDS environment, or bring one up to date"}
_DESCRIPTION = """\
Make a RAPIDS environment with gpurail, JupyterLab and the Dask and GPU
dashboards, and register its Jupyter kernel. Running it again is safe: what you
leave out stays as it was."""
_EXAMPLES = """\
  gpurail env create ~/rapids
  gpurail env create ~/rapids xgboost --rapids 26.10 --cuda 12.8 --module cray-pals
  gpurail env create ~/small --rapids none --with pip --dry-run"""


def main(arguments: Sequence[str]) -> int:
    if not choose("env", "Environments for RAPIDS, Dask and JupyterLab.", ACTIONS, arguments):
        return 0
    flags = _parser().read(arguments[1:])
    names = recipe.Recipe.__struct_fields__
    wishes = {
        k: tuple(v) if isinstance(v, list) else v for k, v in vars(flags).items() if k in names
    }
    settings = load_settings(machine=flags.machine, sysfs=flags.sysfs)
    plan = environment.plan(flags.path, wishes, settings, warn)
    if flags.dry_run:
        emit(_as_script(plan))
        return 0
    environment.create(plan, say)
    made = plan.result
    emit(
        f"Environment  {made.path}\nKernel       {made.kernel}\n"
        f"Run in it    {shlex.quote(made.runner)} COMMAND\n"
        f"JupyterLab   gpurail lab up [HOST] --env {shlex.quote(made.path)}\n"
    )
    return 0


def _as_script(plan: environment.Plan) -> str:
    lines = [f"# gpurail puts a copy of itself in the environment, as {own_wheel.path()}."]
    lines += map(shlex.join, plan.commands)
    lines += (
        f"\ncat > {shlex.quote(path)} <<'END'\n{text}END" for path, text in plan.files.items()
    )
    return "\n".join(lines) + "\n"


def _parser() -> Parser:
    parser = Parser("env create", "PATH [PACKAGE...] [options]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("path", metavar="PATH", help="a new folder, or an environment")
    add("packages", metavar="PACKAGE", nargs="*", default=[], help="more to install")
    installers = typing.get_args(recipe.Installer)
    add("--with", dest="installer", choices=installers, help="default: a conda on PATH, else pip")
    add("--rapids", metavar="VERSION", help="such as 26.10, or none (default: latest)")
    add("--cuda", metavar="VERSION", help="such as 12.8 (default: what the driver supports)")
    add("--python", metavar="VERSION", help="default: 3.12, or with pip this one")
    add("--module", dest="modules", metavar="NAME", action="append", help="for the kernel to load")
    add(
        "--module-path", dest="module_paths", metavar="DIR", action="append", help="to `module use`"
    )
    add("--name", dest="kernel", metavar="NAME", help="of the kernel (default: the folder's)")
    add("--dry-run", action="store_true", help="print the commands, and stop")
    parser.add_machine()
    return parser
