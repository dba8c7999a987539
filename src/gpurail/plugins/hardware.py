"""This node's pairs as they change, for the price of a few small reads."""

import contextlib
import os

import msgspec
from msgspec.structs import replace

from gpurail.base.config import Settings
from gpurail.base.errors import InputError
from gpurail.base.files import load_document, to_json, write_atomically
from gpurail.devices import sysfs
from gpurail.topology.load import read_topology
from gpurail.topology.machine import Machine, Nic
from gpurail.topology.recognise import with_catalog_wiring

FORMAT, VERSION = "gpurail-nics", 1


class _Memory(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    nics: tuple[Nic, ...]


class Hardware:
    """A NIC's driver may move it into a pod, out of sight. The file `memory` keeps its place."""

    def __init__(self, settings: Settings, memory: str) -> None:
        self._settings, self._memory = settings, memory
        self._nics: tuple[Nic, ...] = ()
        self._signs: object = None
        with contextlib.suppress(OSError, InputError), open(memory, "rb") as file:
            self._nics = load_document(file.read(), _Memory, FORMAT, VERSION).nics

    def changed(self) -> Machine | None:
        """The machine, the first time and whenever it may have changed."""
        if (signs := self._read_signs()) == self._signs:
            return None
        machine = read_topology(self._settings).machine
        self._signs = signs
        if not machine.is_live:
            return machine
        seen = {nic.pci for nic in machine.nics} | {nic.name for nic in machine.nics}
        away = [
            nic for nic in self._nics if not {nic.pci, nic.name} & seen and self._is_fitted(nic)
        ]
        nics = tuple(sorted((*machine.nics, *away), key=lambda nic: (nic.pci or "", nic.name)))
        if nics != self._nics:
            self._nics = nics
            with contextlib.suppress(OSError):
                write_atomically(self._memory, to_json(_Memory(nics=nics)))
        return with_catalog_wiring(replace(machine, nics=nics)) if away else machine

    def _is_fitted(self, nic: Nic) -> bool:
        folder = f"{self._settings.sysfs}/bus/pci/devices/{nic.pci}"
        return nic.pci_id == ":".join(sysfs.read(f"{folder}/{n}")[2:] for n in ("vendor", "device"))

    def _read_signs(self) -> object:
        root, found = self._settings.sysfs, list[tuple[str, ...]]()
        for name in sysfs.entries(verbs := f"{root}/class/infiniband"):
            for port in sysfs.entries(ports := f"{verbs}/{name}/ports"):
                found.append((name, sysfs.read(f"{ports}/{port}/state")))
        for name in sysfs.entries(f"{root}/class/net"):
            if name.startswith("hsn"):  # Slingshot's
                found.append((name, sysfs.read(f"{root}/class/net/{name}/operstate")))
        with contextlib.suppress(OSError):
            found.append(tuple(os.listdir(f"{root}/bus/pci/devices")))
        return found
