"""Keeps schemathesis from running made-up commands or waiting, and leads it to real things."""

import schemathesis

REAL = {"id": "1", "allocation": "main", "queue": "shared", "workspace": "vision", "node": "n1"}


@schemathesis.hook
def before_call(context: object, case: schemathesis.Case, kwargs: object) -> None:
    body = case.body if isinstance(case.body, dict) else {}
    for holder in (body, body.get("notebooks")):
        if isinstance(holder, dict) and holder.get("command"):
            holder["command"] = ["true"]
    body.pop("local", None)
    if case.path.endswith(("/wait", "/changes")):
        case.query = {**(case.query or {}), "timeout": 0}
    if case.query:
        case.query.pop("follow", None)
    for name, value in (case.path_parameters or {}).items():
        if name in REAL and case.method != "DELETE" and len(str(value)) % 2:
            case.path_parameters[name] = REAL[name]
