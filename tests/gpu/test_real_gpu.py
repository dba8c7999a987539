"""On a real NVIDIA GPU that nothing else uses."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import as_json, eventually, finish, gpurail, last_job, meters, start

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="this machine has no nvidia-smi"),
]

EXAMPLES = Path(__file__).parents[2] / "examples"
# CUDA's start is idle time of unknown length, so the job says how long it really worked.
HALF_BUSY = f"""
import json, sys, time
sys.path.insert(0, {str(EXAMPLES)!r})
from rank import Gpu
gpu, worked = Gpu(0), 0.0
for _ in range(30):
    start = time.monotonic()
    gpu.work(0.37)
    worked += time.monotonic() - start
    time.sleep(0.37)
print(json.dumps(worked))
"""
FOUR_SECONDS = f"""
import sys
sys.path.insert(0, {str(EXAMPLES)!r})
from rank import Gpu
Gpu(0).work(4)
"""


CUPY_ON_DASK = """
import cupy, dask.array, gpurail.dask, json

def pool():
    import rmm
    kind = type(rmm.mr.get_current_device_resource()).__name__
    return kind, cupy.cuda.get_allocator().__name__

client = gpurail.dask.connect()
ones = dask.array.ones((8000, 8000), chunks=2000).map_blocks(cupy.asarray)
total = float((ones @ ones.T).sum().compute())
print(json.dumps([total, *client.run(pool).values()]))
"""


def nvidia_smi(*fields):
    query = ("nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
    return [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]


def test_the_probe_agrees_with_nvidia_smi():
    print(gpurail("topo").stdout)
    rows = nvidia_smi("uuid", "name", "driver_version", "pci.bus_id", "memory.total")
    gpus = as_json("topo")["gpus"]
    assert [[gpu["uuid"], gpu["model"], gpu["driver"]] for gpu in gpus] == [row[:3] for row in rows]
    for gpu, (*_, address, memory_mib) in zip(gpus, rows, strict=True):
        assert address.lower().endswith(gpu["pci"])
        if memory_mib.isdigit():
            assert gpu["memory_bytes"] >> 20 == pytest.approx(int(memory_mib), abs=1)


def test_the_meter_agrees_with_a_job_that_is_busy_for_half_its_time():
    result = gpurail("run", "--gpus", "1", "--", sys.executable, "-c", HALF_BUSY)
    job = last_job()
    truth, (gpu,) = json.loads(result.stdout) / job["elapsed_s"], job["gpus"]
    print(
        result.stderr, f"The job worked {truth:.1%}, and the meter read {gpu['utilization']:.1%}."
    )
    assert gpu["utilization"] == pytest.approx(truth, abs=0.03)
    assert gpu["unmeasured_s"] < 1
    assert gpu["energy_j"] is None or 5 < gpu["energy_j"] / job["elapsed_s"] < 1500


def test_a_whole_jobs_meter_and_top_see_the_pause_between_two_programs():
    work = shlex.join([sys.executable, "-c", FOUR_SECONDS])
    script = f"gpurail meter; {work}; sleep 5; gpurail top --format json; sleep 3; {work}"
    result = finish(start("sh", "-ec", script))
    eventually(lambda: not meters())
    print(gpurail("report", "--job", "last").stdout)
    job, rail = last_job(), json.loads(result.stdout)["rails"][0]
    assert job["gpus"][0]["idle_s"] == pytest.approx(job["elapsed_s"] - 8, abs=1)
    assert ([each["job"] for each in rail["holders"]], rail["utilization"]) == ([job["id"]], 0)
    assert rail["idle_s"] == pytest.approx(5.5, abs=1)


@pytest.mark.parametrize("transport", ["tcp", "ucx"])
def test_cupy_computes_in_an_rmm_pool_on_a_proven_gpu(transport):
    flags = ("--gpus=1", "--rmm-pool-size=0.25", f"--transport={transport}")
    try:
        print(gpurail("dask", "up", *flags).stderr, gpurail("dask", "status").stdout)
        (worker,) = as_json("dask", "status")["clusters"][0]["workers"]
        result = finish(start(sys.executable, "-c", CUPY_ON_DASK))
    finally:
        gpurail("dask", "down")
    said = result.stdout.splitlines()[-1]  # UCX prints its warnings there too
    assert json.loads(said) == [8000.0**3, ["PoolMemoryResource", "rmm_cupy_allocator"]]
    print(result.stderr, gpurail("report", "--job", "last").stdout)
    (gpu,) = last_job()["gpus"]
    assert (worker["proven"], worker["gpu"]) == (True, gpu["id"])
    assert worker["rmm_pool_size"] == pytest.approx(gpu["memory_bytes"] / 4, abs=256)
    assert gpu["memory_peak_bytes"] > worker["rmm_pool_size"]
    assert gpu["busy_s"] > 0
