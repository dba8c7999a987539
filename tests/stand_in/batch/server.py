"""The jobs behind both sets of commands. A host has four GPUs, and there are two hosts."""

import contextlib
import fcntl
import getpass
import json
import os
import signal
import subprocess
import sys
import time

FOLDER = os.environ["BATCH_STAND_IN"]
HOSTS, GPUS, USER = (os.uname().nodename, "second"), 4, getpass.getuser()
# A job starts with no more than a login would have, and the stand-in driver.
_KEPT = ("HOME", "LD_LIBRARY_PATH", "NVML_STAND_IN", "MLX5_STAND_IN", "GPURAIL_CLAIM_SCOPE")


def main(command):
    with open(f"{FOLDER}/calls", "a") as calls:
        print(command.__name__, file=calls)
    sys.exit(command(sys.argv[1:]))


def has(fault):
    return os.path.exists(f"{FOLDER}/{fault}")


def fail(status, text):
    print(text, file=sys.stderr)
    sys.exit(status)


def login(**more):
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    return kept | {"PATH": f"{FOLDER}/bin:/usr/bin:/bin"} | more


def gpus_of(host, count):
    """Both hosts are this machine, so they count from its two ends."""
    return ",".join(map(str, range(count) if host == HOSTS[0] else range(GPUS - count, GPUS)))


def load(number):
    with contextlib.suppress(FileNotFoundError), open(f"{FOLDER}/{number}.json") as file:
        return json.load(file)
    return None


def every():
    numbers = (int(name[:-5]) for name in os.listdir(FOLDER) if name.endswith(".json"))
    return list(filter(None, map(load, sorted(numbers))))


def cancel(job):
    open(f"{FOLDER}/{job['number']}.cancel", "w").close()


def submit(job, script, variables):
    """`job` has `hosts`, `gpus`, `limit_s`, `after` and `signal`. Gives its number."""
    with open(f"{FOLDER}/count", "a") as count:
        count.write(".")
        count.flush()
        number = 100 + count.tell()
    with open(path := f"{FOLDER}/{number}.sh", "wb") as file:
        file.write(script)
    _save(job := job | {"number": number, "submit": time.time()})
    if not os.fork():
        os.setsid()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        _run(job, path, variables(number))
        os._exit(0)
    if has("mute"):
        time.sleep(600)
    return number


def _save(job):
    path = f"{FOLDER}/{job['number']}"
    with open(f"{path}.new", "w") as file:
        json.dump(job, file)
    os.replace(f"{path}.new", f"{path}.json")


def _run(job, script, environ):
    with open(f"{FOLDER}/machine", "w") as machine:
        while not (ending := _turn(job, machine)):
            time.sleep(0.05)
        if ending != "go":
            return _save(job | {"end": time.time(), "ending": ending})
        _save(job := job | {"start": time.time()})
        environ["CUDA_VISIBLE_DEVICES"] = gpus_of(HOSTS[0], job["gpus"])
        process = subprocess.Popen(["/bin/bash", script], env=environ, cwd="/", process_group=0)
        ending = None
        while process.poll() is None:
            is_late = job["limit_s"] and time.time() > job["start"] + job["limit_s"]
            if not ending and (is_late or has(f"{job['number']}.cancel")):
                ending = "limit" if is_late else "cancelled"
                os.killpg(process.pid, job["signal"])
            time.sleep(0.05)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return _save(job | {"end": time.time(), "ending": ending, "code": process.returncode})


def _turn(job, machine):
    earlier = list(map(load, job["after"]))
    if has(f"{job['number']}.cancel"):
        return "cancelled"
    if any("end" in each and (each["ending"] or each["code"]) for each in earlier):
        return "orphan"
    if is_possible(job) and all("end" in each for each in earlier):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(machine, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return "go"
    return None


def is_possible(job):
    return job["gpus"] <= GPUS and job["hosts"] <= len(HOSTS)
