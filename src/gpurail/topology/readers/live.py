"""This machine: what sysfs shows, joined with what the drivers tell."""

import os

from msgspec.structs import asdict, replace

from gpurail.base.cpuset import CpuSet
from gpurail.base.host import node_name
from gpurail.devices import amdgpu, nvml, nvml_survey
from gpurail.devices.facts import MISMATCH, DriverGpu
from gpurail.topology.machine import LIVE, Gpu, Machine, Nic
from gpurail.topology.readers.sysfs import scan


def probe(root: str, site_snapshot: str) -> Machine:
    machine = scan(root, node_name(), LIVE)
    gpus: list[Gpu] = []
    hidden: list[Gpu] = []
    problems = []
    for vendor in ("nvidia", "amd"):
        on_bus = {gpu.pci: gpu for gpu in machine.gpus if gpu.vendor == vendor}
        known, trouble = _ask_driver(vendor, root)
        if trouble and on_bus:
            problems.append(f"{trouble}, so its GPUs' health and use are unknown")
            gpus += on_bus.values()
        else:
            if trouble == MISMATCH:
                problems.append(MISMATCH)
            gpus += [_joined(each, on_bus.pop(each.pci, None)) for each in known]
            hidden += on_bus.values()
    if any(gpu.vendor == "nvidia" and gpu.uuid for gpu in gpus):
        # Most often a desktop processor's own graphics, which no ROCm drives.
        hidden += [gpu for gpu in gpus if gpu.vendor == "amd" and gpu.index is None]
        gpus = [gpu for gpu in gpus if gpu not in hidden]
        hidden = [replace(gpu, display=gpu.vendor == "amd") for gpu in hidden]
        problems = []
    cores = machine.cores or tuple(CpuSet.of([cpu]) for cpu in range(os.cpu_count() or 1))
    machine = replace(
        machine,
        gpus=tuple(gpus),
        hidden_gpus=tuple(hidden),
        cores=cores,
        problems=tuple(problems),
    )
    if os.path.isfile(site_snapshot):
        from gpurail.topology.site import fill_from_snapshot

        machine = fill_from_snapshot(machine, site_snapshot)
    return replace(machine, nics=_with_data_direct(machine))


def _ask_driver(vendor: str, root: str) -> tuple[list[DriverGpu], str | None]:
    if vendor == "amd":
        if not os.path.isdir(f"{root}/class/kfd"):
            return [], "AMD's compute driver (amdgpu with KFD) is not loaded"
        return amdgpu.survey(root), None
    try:
        return nvml_survey.survey(), None
    except nvml.NvmlUnavailableError as error:
        return [], str(error)


def _joined(known: DriverGpu, on_bus: Gpu | None) -> Gpu:
    """Under WSL and in some containers, the driver knows a GPU that sysfs does not show."""
    fields = asdict(known)
    fields["partitions"] = tuple(_joined(part, None) for part in known.partitions)
    if on_bus:
        fields |= {"numa": on_bus.numa, "pci_id": on_bus.pci_id, "path": on_bus.path}
        fields["has_video_output"] = on_bus.has_video_output
        if on_bus.numa is not None or not known.cpus:
            fields["cpus"] = on_bus.cpus
    return Gpu(id=known.pci or f"{known.vendor}-{known.index}", **fields)


def _with_data_direct(machine: Machine) -> tuple[Nic, ...]:
    if not machine.dma_functions or any(function.vpd_v3 for function in machine.dma_functions):
        return machine.nics
    from gpurail.devices.mlx5 import data_direct_functions

    found = data_direct_functions({nic.name for nic in machine.nics})
    return tuple(replace(nic, dma_function=found.get(nic.name)) for nic in machine.nics)
