"""Measures kube-scheduler's own figure for a decision, on made-up nodes.

The control plane runs in a network namespace that has only loopback.
"""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from processes import daemon, run, wait_until

API, SCHEDULER, ETCD = "https://127.0.0.1:6443", "https://127.0.0.1:10259", "http://127.0.0.1:2379"
PODS = 1500
METRIC = "scheduler_scheduling_algorithm_duration_seconds"
TOKEN = secrets.token_hex()
# The servers make up their own certificates.
TLS = ssl.create_default_context()
TLS.check_hostname, TLS.verify_mode = False, ssl.CERT_NONE
WEB = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TLS)
)


def call(url: str, body: object = None) -> str:
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    with WEB.open(urllib.request.Request(url, data, headers)) as reply:
        return str(reply.read().decode())


def answer(url: str) -> str:
    with contextlib.suppress(OSError):
        return call(url)
    return ""


def node(number: int) -> object:
    size = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "8"}
    return {"metadata": {"name": f"n{number}"}, "status": {"capacity": size, "allocatable": size}}


def pod(number: int) -> object:
    size = {"limits": {"cpu": "1", "nvidia.com/gpu": "1"}}
    containers = [{"name": "main", "image": "none", "resources": size}]
    return {"metadata": {"name": f"p{number}"}, "spec": {"containers": containers}}


def decisions() -> dict[str, float]:
    lines = (line.split() for line in answer(f"{SCHEDULER}/metrics").splitlines())
    return {line[0].removeprefix(METRIC): float(line[1]) for line in lines if METRIC in line[0]}


def measure(programs: Path, nodes: int) -> float:
    run(["ip", "link", "set", "lo", "up"])
    run(["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", "key"])
    Path("tokens").write_text(f"{TOKEN},admin,admin,system:masters\n")
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "users": [{"name": "it", "user": {"token": TOKEN}}],
        "clusters": [{"name": "it", "cluster": {"server": API, "insecure-skip-tls-verify": True}}],
    }
    Path("config").write_text(json.dumps(config))
    api_flags = f"""--etcd-servers={ETCD} --cert-dir=. --token-auth-file=tokens
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --disable-admission-plugins=TaintNodesByCondition,ServiceAccount
        --service-account-issuer={API} --service-account-key-file=key
        --service-account-signing-key-file=key"""
    scheduler_flags = """--kubeconfig=config --leader-elect=false --bind-address=127.0.0.1
        --authorization-always-allow-paths=/metrics"""
    with (
        daemon([programs / "etcd", "--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]),
        daemon([programs / "kube-apiserver", *api_flags.split()]),
    ):
        wait_until(lambda: bool(answer(f"{API}/api/v1/namespaces/default")), "kube-apiserver")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: call(f"{API}/api/v1/nodes", node(n)), range(nodes)))
            pods = f"{API}/api/v1/namespaces/default/pods"
            list(pool.map(lambda n: call(pods, pod(n)), range(PODS)))
        # Started last and left at its default rate of binding, so that it has a core to itself.
        with daemon([programs / "kube-scheduler", *scheduler_flags.split()]):
            wait_until(lambda: decisions().get("_count", 0) >= PODS, "kube-scheduler", every=1)
            found = decisions()
    return found["_sum"] / found["_count"]


def decision_seconds(programs: Path, nodes: int) -> float:
    command = ["unshare", "--net", sys.executable, os.path.abspath(__file__)]
    with tempfile.TemporaryDirectory() as folder:
        found = subprocess.check_output([*command, programs.resolve(), str(nodes)], cwd=folder)
    return float(found)


if __name__ == "__main__":
    print(measure(Path(sys.argv[1]), int(sys.argv[2])))
