"""Prints where this process has landed. With --stay, it then waits for its input to close."""

import json
import os
import sys
import time

KEPT = ("GPURAIL_", "CUDA_", "ROCR_", "HIP_", "UCX_", "NCCL_", "FI_", "OMP_", "MASTER_", "LOCAL_")
# These hold paths of any length, and srun mixes ranks' lines that are over 1,024 bytes.
LONG = ("PARENT", "HOME", "SITE_CONFIG", "SITE_LEDGER", "SNAPSHOT", "SPOOL", "SYSFS", "SAMPLES")
LONG += ("TICKET", "SUBMISSION", "QUEUE_FOLDER")
facts = {
    name: value
    for name, value in os.environ.items()
    if (name.startswith(KEPT) or name in ("RANK", "WORLD_SIZE"))
    and name.removeprefix("GPURAIL_") not in LONG
}
facts["cpus"] = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
facts["pid"], facts["host"] = os.getpid(), os.uname().nodename
os.write(1, json.dumps(facts, separators=",:").encode() + b"\n")
if "--stay" in sys.argv:
    sys.stdin.read()
if "--meet" in sys.argv:  # until that many ranks run at once, so that their claims overlap
    folder, count = sys.argv[-2:]
    os.makedirs(os.path.join(folder, str(os.getpid())))
    while len(os.listdir(folder)) < int(count):
        time.sleep(0.02)
