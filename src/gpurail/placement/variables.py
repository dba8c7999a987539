"""The variables that steer CUDA, ROCm and the communication libraries."""

import re
from collections.abc import Sequence

from gpurail.topology.machine import Gpu, Machine, Nic

Variables = dict[str, str | None]  # None removes one

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
# These act after ROCR_VISIBLE_DEVICES, on what it leaves, so beside it they would filter twice.
ABOVE_ROCR = ("HIP_VISIBLE_DEVICES", CUDA, "GPU_DEVICE_ORDINAL")
VISIBILITY_VARIABLES = (ROCR, *ABOVE_ROCR)
THREADS = "OMP_NUM_THREADS"


def visibility(gpus: Sequence[Gpu], machine: Machine, *, uuids: bool) -> Variables:
    variables: Variables = {}
    if amd := [gpu for gpu in gpus if gpu.vendor == "amd"]:
        variables = dict.fromkeys(ABOVE_ROCR) | {ROCR: _names(amd, uuids=uuids)}
    if nvidia := [gpu for gpu in gpus if gpu.vendor == "nvidia"]:
        # Beside MIG or a lost GPU, CUDA counts differently from NVML, so only UUIDs are safe.
        unsafe = any(g.partitions or g.lost for g in machine.gpus if g.vendor == "nvidia")
        variables[CUDA] = _names(nvidia, uuids=uuids or unsafe)
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return variables


def network(nics: Sequence[Nic], fabric: Sequence[Nic]) -> Variables:
    """`nics` are the rank's own, and empty where the pairing is unknown. `fabric` are the job's."""
    variables: Variables = {}
    # NCCL pairs GPUs and NICs by itself, but only if every rank offers it the same list.
    if verbs := [nic.name for nic in fabric if nic.is_verbs and nic.is_named]:
        variables["NCCL_IB_HCA"] = "=" + ",".join(verbs)
    if not nics or not all(nic.is_named for nic in nics):
        return variables
    if nics[0].kind == "slingshot":
        numbers = (re.sub(r"\D", "", nic.name) for nic in nics)
        return variables | {"FI_CXI_DEVICE_NAME": ",".join(f"cxi{n}" for n in numbers)}
    ports = (f"{nic.name}:{port.number}" for nic in nics for port in nic.usable_ports)
    variables["UCX_NET_DEVICES"] = ",".join(ports)
    if nics[0].kind == "efa":
        variables["FI_EFA_IFACE"] = ",".join(nic.name for nic in nics)
    else:
        variables["FI_VERBS_DEVICE_NAME"] = nics[0].name  # it takes a single name
    return variables


def _names(gpus: Sequence[Gpu], *, uuids: bool) -> str:
    if uuids and all(gpu.uuid for gpu in gpus):
        return ",".join(gpu.id for gpu in gpus)
    return ",".join(gpu.id if gpu.index is None else str(gpu.index) for gpu in gpus)
