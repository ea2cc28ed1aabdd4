"""A real control plane with made-up nodes, and a client that spends as little as it can."""

import asyncio
import base64
import contextlib
import json
import os
import re
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from processes import daemon

SCRIPT = Path(__file__).resolve().parent.parent / "scripts/test-cluster"
CONNECTIONS = 32
PODS = "/api/v1/namespaces/default/pods"
EVENTS = "/api/v1/namespaces/default/events"

Call = tuple[str, str, object]


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self.pods = 0
        config = self.kubeconfig.read_text()
        self.port, self.token, authority = (
            re.findall(pattern, config)[0]
            for pattern in (r"server: .*:(\d+)", r'token: "(\w+)"', r"authority-data: (\S+)")
        )
        self.tls = ssl.create_default_context(cadata=base64.b64decode(authority).decode())

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection("127.0.0.1", self.port, ssl=self.tls, limit=1 << 24)

    def encode(self, call: Call) -> bytes:
        method, path, body = call
        data = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: it\r\nAuthorization: Bearer {self.token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        return head.encode() + data

    async def send(self, calls: Iterable[Call]) -> None:
        """Makes them all, several at a time, and parses no answer."""
        requests = iter([self.encode(call) for call in calls])

        async def keep_sending() -> None:
            reader, writer = await self.connect()
            for request in requests:
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"Content-Length: (\d+)", head)
                ending = b"\r\n0\r\n\r\n"
                body = await (
                    reader.readexactly(int(length[1])) if length else reader.readuntil(ending)
                )
                if not head.startswith(b"HTTP/1.1 2"):
                    raise RuntimeError(body.decode())
            writer.close()

        await asyncio.gather(*(keep_sending() for _ in range(CONNECTIONS)))

    async def get(self, path: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """In HTTP/1.0, whose body comes with no framing."""
        reader, writer = await self.connect()
        writer.write(f"GET {path} HTTP/1.0\r\nAuthorization: Bearer {self.token}\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        return reader, writer

    async def watch(self, path: str, count: int, opened: asyncio.Event) -> tuple[float, float]:
        """When the first and the last of so many objects appeared."""
        reader, writer = await self.get(f"{path.partition('?')[0]}?limit=1")
        last, seen, first = await reader.read(), 0, 0.0
        # A busy API server drops its watchers now and then.
        while seen < count:
            writer.close()
            version = re.findall(rb'"resourceVersion":"(\d+)"', last)[0].decode()
            reader, writer = await self.get(f"{path}&watch=true&resourceVersion={version}")
            opened.set()
            while seen < count and (line := await reader.readline()):
                last, first = line, first or time.monotonic()
                seen += line.startswith(b'{"type":"ADDED"')
        writer.close()
        return first, time.monotonic()

    def add_nodes(self, numbers: range) -> None:
        size = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "8"}

        def node(name: str) -> Call:
            labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
            status = {"capacity": size, "allocatable": size}
            return (
                "POST",
                "/api/v1/nodes",
                {"metadata": {"name": name, "labels": labels}, "status": status},
            )

        asyncio.run(self.send(node(f"n{number}") for number in numbers))

    def add_pods(self, count: int, scheduler: str) -> None:
        """In place of any that are there."""
        size = {"limits": {"cpu": "1", "nvidia.com/gpu": "1"}}
        spec = {
            "schedulerName": scheduler,
            "containers": [{"name": "main", "image": "none", "resources": size}],
        }
        gone = (("DELETE", f"{PODS}/p{n}?gracePeriodSeconds=0", None) for n in range(self.pods))
        asyncio.run(self.send(gone))
        self.pods = count
        pods = (("POST", PODS, {"metadata": {"name": f"p{n}"}, "spec": spec}) for n in range(count))
        asyncio.run(self.send(pods))

    @contextlib.contextmanager
    def kube_scheduler(self, *flags: str) -> Iterator[tuple[int, Callable[[], dict[str, float]]]]:
        """Gives its pid, and a way to read its metrics."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        # It makes up its own certificate.
        trusting = ssl.create_default_context()
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        web = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
        )

        def metrics() -> dict[str, float]:
            with (
                contextlib.suppress(OSError),
                web.open(f"https://127.0.0.1:{port}/metrics") as reply,
            ):
                lines = (line.split() for line in reply.read().decode().splitlines())
                return {line[0]: float(line[1]) for line in lines if len(line) == 2}
            return {}

        command = f""". {self.folder}/env && exec kube-scheduler --kubeconfig="$KUBECONFIG" \
            --leader-elect=false --bind-address=127.0.0.1 --secure-port={port} \
            --authorization-always-allow-paths=/metrics {" ".join(flags)}"""
        with daemon(["bash", "-c", command]) as pid:
            yield pid, metrics


@contextlib.contextmanager
def start(kubelets: int = 0) -> Iterator[Cluster]:
    """With kubelets it runs kube-scheduler too."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "cluster"
        try:
            environment = {**os.environ, "TEST_CLUSTER_SCHEDULER": str(kubelets)}
            subprocess.run(
                [SCRIPT, "up", "--kubelets", str(kubelets), folder], env=environment, check=True
            )
            yield Cluster(folder)
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True)
