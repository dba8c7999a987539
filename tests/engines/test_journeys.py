"""From start to end, as the README has them. test_lab and test_pairs_kubernetes have the others."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.stand_in.machines import JOB

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("slurm")]

TRAIN = (*JOB, "--device=LOCAL_RANK", "busy:4")
ON_SLURM = {"GPURAIL_SCHEDULER": "auto"}


def figures(slurm, job):
    said = slurm.gpurail("report", "--job", job, "--format=json", env=ON_SLURM).stdout
    (found,) = json.loads(said)["jobs"]
    return found


def test_a_researcher_finds_three_idle_gpus_and_puts_them_to_work(slurm):
    script = (
        f"#!/bin/bash\n#SBATCH --gpus-per-node=4\ngpurail meter\nLOCAL_RANK=0 {shlex.join(TRAIN)}\n"
    )
    Path("job.sh").write_text(script)
    before = slurm.run("sbatch", "--parsable", "job.sh").stdout.strip()
    slurm.gpurail("wait", before, env=ON_SLURM)
    assert (
        "3 of 4 GPUs were never used"
        in slurm.gpurail("report", "--job", before, env=ON_SLURM).stdout
    )
    after = slurm.gpurail(
        "submit", "--gpus=4", "--ranks=4", "--", *TRAIN, env=ON_SLURM
    ).stdout.strip()
    slurm.output(after)
    assert figures(slurm, after)["busy_hours"] > 3 * figures(slurm, before)["busy_hours"] > 0
    slurm.gpurail("report", "--by=user", "-o", "month.html", env=ON_SLURM)
    assert "root" in Path("month.html").read_text()


def test_a_lab_moves_its_jobs_to_slurm_by_one_line(slurm, node):
    words = ("submit", "--gpus=2", "--time=10m", "--name=sweep", "-e", "RATE=0.1", "--")
    words += (
        sys.executable,
        "-c",
        "import os; print(*map(os.getenv, ('RATE', 'GPURAIL_GPU_COUNT')))",
    )
    here = slurm.gpurail(*words, env=node.variables).stdout.strip()
    Path("home/config.toml").write_text('on = "slurm"\n')
    there = slurm.gpurail(*words).stdout.strip()
    assert [job.partition(":")[0] for job in (here, there)] == ["local", "slurm"]
    assert all("0.1 2\n" in slurm.output(job) for job in (here, there))
    assert slurm.gpurail("jobs").stdout.count("sweep") == 2
