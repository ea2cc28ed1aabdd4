"""Times allot beside Slurm and HyperQueue, in one run on one machine.

Needs root, Debian's slurmctld, slurmd, slurm-client, munge and iproute2, and
PyPI's hyperqueue. It moves itself into a network namespace that has only
loopback, since HyperQueue listens on every address.

    python bench/single_machine.py target/dist/allot
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from processes import daemon, run, wait_until

SLOTS = 8
MEMBERS = 2000
# Its first act is to read the clock that the submitter read.
STAMP = ["/bin/date", "+%s%N"]
IN_NAMESPACE = "ALLOT_BENCH_IN_NAMESPACE"


@contextlib.contextmanager
def allot_server(allot: Path, folder: Path) -> Iterator[int]:
    os.environ["ALLOT_HOME"] = str(folder / "allot")
    cluster = folder / "cluster.yaml"
    cluster.write_text(f"nodes: [{{name: n1, cpus: {SLOTS}}}]\n")
    with daemon([allot, "serve", "--listen", "127.0.0.1:0", "--config", cluster]) as pid:
        wait_until((folder / "allot/server.json").exists, "allot")
        yield pid


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[None]:
    """With the settings that Slurm's high-throughput guide names, sized for one node."""
    host, key, sock = socket.gethostname().split(".")[0], folder / "key", folder / "munge"
    settings = {
        "ClusterName": "bench",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "AuthInfo": f"socket={sock}",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerType": "sched/builtin",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
        "PriorityType": "priority/basic",
        "SlurmctldDebug": "error",
        "SlurmdDebug": "error",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs={SLOTS}",
        "PartitionName": f"all Nodes={host} Default=YES",
    }
    config = folder / "slurm.conf"
    config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    os.environ["SLURM_CONF"] = str(config)
    run(["mungekey", "--create", "--keyfile", key])
    munge = f"munged -F -f --num-threads 10 --key-file {key} -S {sock}".split()
    munge += f"--pid-file {folder}/munge.pid --seed-file {folder}/seed".split()
    with daemon(munge):
        wait_until(sock.exists, "munge")
        with daemon(["slurmctld", "-D"]), daemon(["slurmd", "-D"]):
            wait_until(lambda: "idle" in run(["sinfo", "-h", "-o", "%T"]).split(), "Slurm")
            yield


def start_latencies(launchers: dict[str, list[str]], samples: int) -> dict[str, list[float]]:
    """In milliseconds. The launchers take turns, with random gaps between jobs."""
    latencies: dict[str, list[float]] = {name: [] for name in launchers}
    for _ in range(samples):
        for name, launcher in launchers.items():
            time.sleep(random.uniform(0.1, 0.3))
            submitted = time.time_ns()
            latencies[name].append((int(run(launcher + STAMP)) - submitted) / 1e6)
    return latencies


def rate(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return MEMBERS / (time.perf_counter() - began)


def allot_rate(allot: Path) -> float:
    submit = [str(allot), "submit", "--array", f"1-{MEMBERS}", "--", "/bin/true"]
    return rate(lambda: run([allot, "wait", run(submit).strip()]))


def hyperqueue_rate(with_log_files: bool) -> float:
    """From submission, so building the job and starting the cluster are not counted."""
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    job = Job()
    streams = {} if with_log_files else {"stdout": None, "stderr": None}
    members = [job.program(["/bin/true"], **streams) for _ in range(MEMBERS)]
    # Its client looks only once a second, so a last task tells the time.
    job.program(STAMP, deps=members, stdout="ended", stderr=None)
    with LocalCluster(worker_config=WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()
        warm_up = Job()
        warm_up.program(["/bin/true"], stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(warm_up)])
        began = time.time_ns()
        client.wait_for_jobs([client.submit(job)])
    return MEMBERS * 1e9 / (int(Path("ended").read_text()) - began)


def hyperqueue_apart(with_log_files: bool) -> float:
    """In a process and a folder of its own, so that one round leaves nothing for the next."""
    command = [sys.executable, __file__, "--hyperqueue-round", json.dumps(with_log_files), "-"]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        done = subprocess.run(command, cwd=folder, check=True, text=True, capture_output=True)
    return float(done.stdout.splitlines()[-1])


def xargs_rate() -> float:
    return rate(lambda: run(["sh", "-c", f"seq {MEMBERS} | xargs -n1 -P{SLOTS} /bin/true"]))


def idle_use(server: int, seconds: float) -> str:
    """Of the server together with the launcher that it keeps."""
    children = Path(f"/proc/{server}/task").glob("*/children")
    pids = [str(server), *(pid for listing in children for pid in listing.read_text().split())]

    def cpu_nanoseconds() -> int:
        threads = (stat for pid in pids for stat in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(stat.read_text().split()[0]) for stat in threads)

    # Long enough for the runtime's spare threads to have gone.
    time.sleep(12)
    before = cpu_nanoseconds()
    time.sleep(seconds)
    used = (cpu_nanoseconds() - before) / 1e6
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    sizes = (int(status.split("VmRSS:")[1].split()[0]) / 1024 for status in statuses)
    resident = " + ".join(f"{size:.1f}" for size in sizes)
    return f"{resident} MiB resident, {used:.2f} ms of CPU in {seconds:.0f} s"


def measure(allot: Path, folder: Path, samples: int, rounds: int) -> None:
    with allot_server(allot, folder) as pid:
        run([allot, "run", "--", "/bin/true"])
        print(f"Idle server, after one job: {idle_use(pid, 10)}")
        with slurm(folder):
            launchers = {"allot run": [str(allot), "run", "--"], "srun": ["srun"], "spawn": []}
            latencies = start_latencies(launchers, samples)
        print(f"Submit to process start, ms ({samples} jobs each)")
        for name, times in latencies.items():
            median = statistics.median(times)
            ratio = median / statistics.median(latencies["srun"])
            print(f"  {name:10} median {median:5.1f}  max {max(times):5.1f}  {ratio:.2f} of srun")

        contenders: dict[str, Callable[[], float]] = {
            "allot": lambda: allot_rate(allot),
            "HyperQueue": lambda: hyperqueue_apart(True),
            "HyperQueue, no log files": lambda: hyperqueue_apart(False),
            "xargs": xargs_rate,
        }
        results = [{name: once() for name, once in contenders.items()} for _ in range(rounds)]
        print(f"Array of {MEMBERS} /bin/true on {SLOTS} slots, jobs a second ({rounds} rounds)")
        ours = statistics.median(result["allot"] for result in results)
        for name in contenders:
            rates = [result[name] for result in results]
            median, spread = statistics.median(rates), f"{min(rates):.0f} to {max(rates):.0f}"
            print(f"  {name:25} median {median:4.0f} ({spread})  allot is {ours / median:.2f}x")
        print(f"Idle server, after all that: {idle_use(pid, 10)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hyperqueue-round", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if IN_NAMESPACE not in os.environ:
        os.environ[IN_NAMESPACE] = "1"
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv])
    if args.hyperqueue_round is not None:
        print(hyperqueue_rate(args.hyperqueue_round))
        return
    run(["ip", "link", "set", "lo", "up"])
    # glibc may refuse IPv4 look-ups where 127.0.0.1 is the only address.
    run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    allot = args.allot.resolve()
    # /var/tmp is on disk even where /tmp is in memory, and the syncs are part of what is timed.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, contextlib.chdir(folder):
        measure(allot, Path(folder), args.samples, args.rounds)


if __name__ == "__main__":
    main()
