"""Runs a cell in a new kernel, as a browser would, and prints its output. Arguments: host, cookie, code."""

import json
import sys
import urllib.request

import websocket

host, cookie, code = sys.argv[1:]
# Not every resolver knows that *.localhost is loopback.
address = "127.0.0.1:" + host.split(":")[1]
headers = {"Host": host, "Cookie": cookie, "Origin": f"http://{host}"}
request = urllib.request.Request(f"http://{address}/api/kernels", b"{}", headers)
with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
    kernel = json.load(response)["id"]

channel = websocket.create_connection(
    f"ws://{address}/api/kernels/{kernel}/channels",
    host=host,
    origin=f"http://{host}",
    cookie=cookie,
    http_no_proxy=["127.0.0.1"],
    timeout=240,
)
header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "version": "5.3"}
cell = {"header": header, "content": {"code": code, "silent": False}, "channel": "shell"}
channel.send(json.dumps(cell | {"parent_header": {}, "metadata": {}}))
while True:
    message = json.loads(channel.recv())
    if message["parent_header"].get("msg_id") == "1":
        content = message["content"]
        print(content.get("text", "") + content.get("evalue", ""), end="", flush=True)
        if content.get("execution_state") == "idle":
            break
