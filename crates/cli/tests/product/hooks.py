"""Keeps schemathesis from running made-up commands or waiting, and leads it to real things."""

import os
import zlib

import schemathesis

REAL = {"id": "1", "allocation": "main", "queue": "shared", "workspace": "vision", "node": "n1"}
REAL |= {"notebook": "lab"}
JOB = {"command": ["true"], "workspace": "vision"}
NEEDED = {"/api/v1/jobs": JOB, "/api/v1/jobs/dry-run": JOB, "/api/v1/notebooks": {"cpus": 0.1}}


def lead(case: schemathesis.Case) -> None:
    """With one made-up key at most, a request gets past the first check."""
    for name in REAL.keys() & (case.path_parameters or {}).keys():
        if case.method != "DELETE":
            case.path_parameters[name] = REAL[name]
    if isinstance(case.body, dict) and not case.path.startswith(("/api/v1/probes", "/api/v1/cell")):
        case.body = dict(list(case.body.items())[-1:]) | NEEDED.get(case.path, {})
    case.query = dict(list((case.query or {}).items())[-1:])


@schemathesis.hook
def before_call(context: object, case: schemathesis.Case, kwargs: dict[str, object]) -> None:
    if zlib.crc32(repr((case.path_parameters, case.query, case.body)).encode()) % 3:
        lead(case)
    body = case.body if isinstance(case.body, dict) else {}
    for holder in (body, body.get("notebooks")):
        if isinstance(holder, dict) and holder.get("command"):
            holder["command"] = ["true"]
    body.pop("local", None)
    case.query = {key: value for key, value in (case.query or {}).items() if key != "follow"}
    if case.path.endswith(("/wait", "/changes")):
        case.query["timeout"] = 0
    token = os.environ["SCHEDULER_TOKEN" if case.path.startswith("/api/v1/cell") else "ADMIN_TOKEN"]
    case.headers["Authorization"] = f"Bearer {token}"
