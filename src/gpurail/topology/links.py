"""Rails as single pairs of one GPU and one NIC, for engines that hand out each device apart."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from gpurail.topology.machine import Gpu, Machine, Nic, Port
from gpurail.topology.pairing import Rail, Topology, pair

# Where several NICs are as near as this, any of them is as good.
_PROVEN = ("data-direct", "switch", "host-bridge")


class Pair(NamedTuple):
    """`slot` counts among its GPU's NICs. `sharers` is the number of GPUs that its NIC serves."""

    gpu: Gpu
    nic: Nic
    rail: Rail
    slot: int
    sharers: int
    is_up: bool

    @property
    def is_guess(self) -> bool:
        return is_guess(self.rail)


def is_guess(rail: Rail) -> bool:
    return rail.confidence != "certain" and (rail.confidence != "tie" or rail.link not in _PROVEN)


def as_built(machine: Machine) -> Topology:
    """Paired as if every NIC were up.

    A fault then neither gives a GPU its neighbour's NIC, nor moves other pairs, nor renames a
    complex. A spare port on a card that is up stays out.
    """
    working = {_card(nic) for nic in machine.nics if nic.usable_ports}

    def revived(nic: Nic) -> Nic:
        if _card(nic) in working:
            return nic
        # A port that is down tells the lowest speed that there is.
        speed = max(each.speed_gbps or 0 for each in machine.nics if each.pci_id == nic.pci_id)
        return replace(nic, ports=(Port(1, "unknown", speed or None),))

    return pair(replace(machine, nics=tuple(map(revived, machine.nics))))


def pairs(machine: Machine) -> list[Pair]:
    built = as_built(machine)
    gpus, nics = {gpu.id: gpu for gpu in built.gpus}, {nic.name: nic for nic in built.nics}
    is_up = {nic.name: bool(nic.usable_ports) for nic in machine.nics}
    load = Counter(name for rail in built.rails for name in rail.nics)
    return [
        Pair(gpus[rail.gpu], nics[name], rail, slot, load[name], is_up[name])
        for rail in built.rails
        for slot, name in enumerate(rail.nics)
    ]


def _card(nic: Nic) -> str:
    return nic.pci[:-1] if nic.pci else nic.name
