"""`gcloud compute tpus` for one pod, whose two workers are local processes.

The folder $CLOUD holds everything: the files `tpu-vm` and `queued-resources` have the state of the
pod and of its request, `calls` has the calls so far, and `worker-N` is a worker's home.
$FAIL and $HANG name a verb that fails or hangs. $COORDINATOR is where the workers meet.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
POD, REQUEST = CLOUD / "tpu-vm", CLOUD / "queued-resources"
HOMES = [CLOUD / f"worker-{index}" for index in range(2)]
STATE_FIELDS = {"tpu-vm": "state", "queued-resources": "state.state"}
# From gcloud's reference: the flags of each command that the launcher may use.
EVERYWHERE = {"zone", "project", "quiet", "format"}
FLAGS = {
    "tpu-vm create": {"accelerator-type", "version", "spot", "network"},
    "tpu-vm delete": set(),
    "tpu-vm list": set(),
    "tpu-vm scp": {"worker"},
    "tpu-vm ssh": {"worker", "command"},
    "queued-resources create": {"accelerator-type", "runtime-version", "node-id", "spot"},
    "queued-resources delete": {"force"},
    "queued-resources list": set(),
}


def boot():
    POD.write_text("READY")
    for home in HOMES:
        home.mkdir()


def create(group):
    assert not POD.exists()
    assert not REQUEST.exists()
    if group == "tpu-vm":
        boot()
    else:
        REQUEST.write_text("WAITING_FOR_RESOURCES")


def delete(group, flags):
    assert "quiet" in flags
    assert "force" in flags or not REQUEST.exists()
    (CLOUD / group).unlink()
    POD.unlink(missing_ok=True)
    for home in HOMES:
        shutil.rmtree(home, ignore_errors=True)


def show(group, flags):
    assert flags["format"] == f"value(name.basename(),{STATE_FIELDS[group]})"
    print("pod-of-a-colleague\tREADY")
    if (CLOUD / group).exists():
        state = (CLOUD / group).read_text()
        print(f"pod\t{state}")
        if state == "WAITING_FOR_RESOURCES":
            REQUEST.write_text(os.environ.get("QUEUE_OUTCOME", "ACTIVE"))
            if REQUEST.read_text() == "ACTIVE":
                boot()


def ssh(command, home):
    environment = os.environ | {
        "HOME": str(home),
        "JAX_ANOMALY_COORDINATOR": os.environ.get("COORDINATOR", "127.0.0.1:0"),
        "JAX_ANOMALY_PROCESSES": str(len(HOMES)),
        "JAX_ANOMALY_PROCESS_ID": str(HOMES.index(home)),
    }
    return subprocess.Popen(["sh", "-c", command], cwd=home, env=environment)


def main(arguments):
    with (CLOUD / "calls").open("a") as calls:
        print(json.dumps(arguments), file=calls)
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    compute, tpus, group, verb, *names = (word for word in arguments if not word.startswith("--"))
    assert (compute, tpus) == ("compute", "tpus")
    assert {"zone"} <= set(flags) <= FLAGS[f"{group} {verb}"] | EVERYWHERE
    if verb == os.environ.get("FAIL"):
        return "ERROR: (gcloud) it failed"
    if verb == os.environ.get("HANG"):
        print("hanging", flush=True)
        time.sleep(30)
    homes = HOMES if flags.get("worker") == "all" else [HOMES[int(flags.get("worker", 0))]]
    match verb:
        case "create":
            create(group)
        case "delete":
            delete(group, flags)
        case "list":
            show(group, flags)
        case "scp":
            assert names.pop() == "pod:"
            for home in homes:
                for name in names:
                    shutil.copy(name, home)
        case "ssh":
            workers = [ssh(flags["command"], home) for home in homes]
            return max(worker.wait() for worker in workers)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
