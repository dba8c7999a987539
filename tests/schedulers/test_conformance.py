"""What every engine must do alike. Slurm, Kubernetes and Nomad are real, and need root."""

import os

import pytest

from tests.engines import sites

HOSTILE = (
    *("two words", "'single'", '"double"', "$(touch pwned)", "`touch pwned`", "back\\slash", "*"),
    *(
        "a\nb\n",
        "\n#SBATCH --hold\n#PBS -h\n#BSUB -H",
        "%j %J %%",
        "${HOME}",
        "$(HOME)",
        "$$",
        "$$(x)",
    ),
    *("${NOMAD_JOB_ID}", "$${x}", "%{if}", "{{ x }}", "", ":", "--", "-n", "a,b=c", "\r\t\x01\x7f"),
    *("é", "e\u0301", "🚂", "\udcff\udcfe", "1e3", "y", "null"),
)
HEX = 'for each; do printf %s "$each" | od -An -v -tx1 | tr -d " \\n"; echo .; done'


def real(name):
    return pytest.param(name, marks=[pytest.mark.engine, pytest.mark.xdist_group(name)])


@pytest.fixture(params=["local", "pbs", "lsf", *map(real, ("slurm", "kubernetes", "nomad"))])
def site(request, libraries, tmp_path):
    if request.param == "local":
        return sites.local(libraries, tmp_path)
    if request.param in ("pbs", "lsf"):
        return sites.stand_in(request.param, libraries, tmp_path)
    return request.getfixturevalue(request.param)


def test_a_job_succeeds_and_its_log_has_both_streams(site):
    job = site.submit("--name=hello", "--", "sh", "-c", "echo out $RANK; sleep 1; echo err >&2")
    assert job.startswith(f"{site.name}:")
    followed = site.gpurail("logs", job, "--follow").stdout
    assert [line.strip() for line in followed.splitlines() if line[:3] in ("out", "err")] in (
        ["out 0", "err"],
        ["out", "err"],
    )
    assert site.output(job) == followed
    found = site.job(job.rpartition(":")[2])
    assert (found["id"], found["name"], found["state"], found["status"]) == (
        job,
        "hello",
        "succeeded",
        0,
    )
    assert found["submit"] - 60 <= found["start"] <= found["end"]
    assert "hello" in site.gpurail("jobs").stdout


def test_a_failure_has_its_exit_status(site):
    job = site.submit(
        "--gpus=2", "--ranks=2", "--", "sh", "-c", '[ "$RANK" = 0 ] && exec sleep 100; exit 7'
    )
    site.output(job, status=7)
    found = site.job(job)
    assert (found["state"], found["status"]) == ("failed", 7)
    assert "7" in found["reason"]


def test_jobs_are_cancelled_while_they_wait_and_while_they_run(site):
    first = site.submit(*site.whole, "--", "sh", "-c", "echo begun; exec sleep 300")
    site.until(
        first,
        lambda job: job["state"] == "running" and "begun" in site.gpurail("logs", first).stdout,
    )
    second = site.submit("--gpus=4", "--", "sh", "-c", "echo never")
    assert site.until(second, lambda job: job["reason"])["state"] == "queued"
    for job in (second, first):
        assert "cancelled 1 job" in site.gpurail("cancel", job).stderr
        assert "was cancelled" in (waited := site.gpurail("wait", job, status=None)).stderr
        assert waited.returncode
        assert site.job(job)["state"] == "cancelled"
    assert "begun" in site.gpurail("logs", first).stdout
    assert "never" not in site.gpurail("logs", second).stdout
    assert "had ended already" in site.gpurail("cancel", first).stderr


def test_a_job_is_stopped_at_its_time_limit(site):
    job = site.submit("--time=5s", "--", "sh", "-c", "echo begun; exec sleep 300")
    if site.name == "slurm":  # whose least is a minute
        site.until(job, lambda found: found["state"] == "running")
        assert "TimeLimit=00:01:00" in site.run("scontrol", "show", "job", job.split(":")[2]).stdout
        site.run("scontrol", "update", f"JobId={job.split(':')[2]}", "EndTime=now+3")
    assert site.gpurail("wait", job, status=None).returncode
    found = site.job(job)
    assert found["state"] == "failed"
    assert "time limit" in found["reason"]
    assert "begun" in site.gpurail("logs", job).stdout


def test_an_impossible_request_is_refused_or_held_with_the_engines_reason(site):
    if site.name in ("local", "slurm"):
        result = site.gpurail("submit", f"--on={site.name}", "--gpus=9", "--", "true", status=None)
        assert (result.returncode in (1, 2), result.stdout) == (True, "")
        assert "4" in result.stderr
        return
    reasons = {
        "pbs": "Can Never Run",
        "lsf": "ngpus_physical",
        "kubernetes": "Insufficient nvidia.com/gpu",
        "nomad": "missing devices",
    }
    job = site.submit("--gpus=9", "--", "true")
    assert site.until(job, lambda found: reasons[site.name] in found["reason"])["state"] == "queued"
    assert reasons[site.name] in site.gpurail("jobs").stdout
    site.gpurail("cancel", "--all")
    site.until(job, lambda found: found["state"] == "cancelled")


@pytest.mark.parametrize("is_text", [True, False], ids=["text", "bytes"])
def test_arguments_and_variables_arrive_byte_for_byte(site, tmp_path, is_text):
    """Kubernetes and Nomad carry plain text themselves, and the rest is spelled out for them."""
    odd = ("\udcff", "${", "%{", "\u0301") if site.name == "nomad" else ("\udcff",)
    words = [each for each in HOSTILE if not (is_text and any(sign in each for sign in odd))]
    variables = [f"--env=V{number}={word}" for number, word in enumerate(words)]
    script = 'set -- "$@" ' + " ".join(f'"$V{n}"' for n in range(len(words))) + f"; {HEX}"
    name = "x\n#SBATCH --hold\n#PBS -h\n#BSUB -H $(id) %j"
    (folder := tmp_path / "a %j $(dir)\n'x").mkdir()
    job = site.submit(
        f"--name={name}", *variables, "--", "sh", "-c", script, "sh", *words, cwd=folder
    )
    arrived = [
        line for line in site.output(job).splitlines() if line.endswith(".") and " " not in line
    ]
    assert arrived == [f"{os.fsencode(each).hex()}." for each in words * 2]
    assert not list(tmp_path.rglob("pwned"))


def test_an_unknown_id_is_refused(site):
    result = site.gpurail("wait", f"{site.name}:999999", status=125)
    assert "999999" in result.stderr
