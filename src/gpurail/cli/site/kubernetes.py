"""`gpurail site kubernetes`."""

import os
from collections.abc import Sequence

from gpurail.base.config import load_settings
from gpurail.base.host import node_name
from gpurail.cli.options import Parser
from gpurail.cli.output import say
from gpurail.topology.writers import dra

_DESCRIPTION = """\
Be this node's link driver: publish a link for each GPU and NIC that belong
together, so that a claim can ask for pairs. The Helm chart runs it on each node."""
_EXAMPLES = """\
  sudo gpurail site kubernetes --node gpu-17
  gpurail topo --format dra --node gpu-17    # what it would publish"""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("site kubernetes", "[options]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("--node", metavar="NAME", help="default: NODE_NAME, or this host's name")
    add("--kubelet-dir", metavar="DIR", default="/var/lib/kubelet", help="default: %(default)s")
    add("--cdi-dir", metavar="DIR", default="/var/run/cdi", help="default: %(default)s")
    add("--health-dir", metavar="DIR", help="keep the files `alive` and `ready` there, for probes")
    parser.add_machine()
    flags = parser.read(arguments)
    from gpurail.plugins.link_agent import Agent, Places

    settings = load_settings(machine=flags.machine, sysfs=flags.sysfs)
    node = dra.checked_node(flags.node or os.environ.get("NODE_NAME") or node_name().lower())
    places = Places(os.path.abspath(flags.kubelet_dir), flags.cdi_dir, flags.health_dir)
    Agent(settings, node, places, say).run(2 * settings.poll_seconds)
    return 0
