"""What all scenes use."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, Page, expect

URL = os.environ["ALLOT_URL"]
# The pages may ask nothing of any other.
ORIGINS = [URL]
TOKENS = json.loads(os.environ["TOKENS"])
PATIENCE_MS = 240_000
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
AWAIT_GO = "until [ -e go ]; do sleep 0.05; done"

complaints: list[str] = []


def allot(user: str, words: str) -> Any:  # noqa: ANN401
    command = [os.environ["ALLOT"], "--json", *shlex.split(words)]
    environment = os.environ | {"ALLOT_TOKEN": TOKENS[user]}
    return json.loads(subprocess.check_output(command, env=environment) or "null")


def submit(user: str, flags: str) -> str:
    return allot(user, f"submit {flags} -- sh -c '{AWAIT_GO}'")["id"]


def enter(page: Page, user: str) -> None:
    page.goto(f"{URL}/#{allot(user, 'dashboard')['url'].partition('#')[2]}")
    expect(page.locator(".user")).to_have_text(user)


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def link(page: Page, name: str) -> Locator:
    return page.get_by_role("link", name=name, exact=True)


def confirm(page: Page, verb: str) -> None:
    button(page.get_by_role("dialog"), verb).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def pardon(status: int) -> None:
    """Chromium itself reports each refusal by the server."""
    assert any(str(status) in it for it in complaints), complaints
    complaints[:] = [it for it in complaints if f"status of {status}" not in it]


def wait_until(is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not is_so():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def running(user: str, flags: str) -> str:
    job = submit(user, flags)
    wait_until(lambda: allot(user, f"status {job}")["state"] == "running")
    return job


def apply(cluster: dict[str, Any]) -> None:
    Path("more.json").write_text(json.dumps(cluster))
    allot("admin", "apply -f more.json")


def visit(page: Page, path: str, title: str) -> None:
    page.goto(f"{URL}/#/{path}")
    expect(page.locator("main[aria-busy=false] h1")).to_contain_text(title)


def row(page: Page, text: str) -> Locator:
    return page.get_by_role("row").filter(has_text=text)
