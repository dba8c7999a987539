"""A Nomad plugin that offers four GPUs as NVIDIA's does. They are the NVML stand-in's."""

import gpurail
from gpurail.plugins import nomad_protocol


class Gpus:
    def groups(self):
        gpus = gpurail.topo().gpus
        attributes = {
            "memory": {"int": gpus[0].memory_bytes >> 20, "unit": "MiB"},
            "power": {"int": 700, "unit": "W"},
            "driver_version": {"string": gpus[0].driver},
        }
        devices = [{"id": gpu.uuid, "healthy": True} for gpu in gpus]
        names = {"vendor": "nvidia", "type": "gpu", "name": gpus[0].model}
        return [names | {"devices": devices, "attributes": attributes}]

    def reserve(self, ids):
        return {"envs": {"NVIDIA_VISIBLE_DEVICES": ",".join(ids)}}

    def statistics(self):
        return []


nomad_protocol.serve("nvidia-gpu", "1.1.0", Gpus(), 3600)
