"""Plays one scene, such as `basics.researcher`, on the server that mod.rs has started."""

import importlib
import shutil
import sys

from browsing import ORIGINS, PATIENCE_MS, complaints
from playwright.sync_api import ConsoleMessage, expect, sync_playwright


def complain(message: ConsoleMessage) -> None:
    if message.type == "error":
        complaints.append(f"{message.text} at {message.location['url']}")


module, scene = sys.argv[1].split(".")
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"),
        args=["--no-proxy-server", "--host-resolver-rules=MAP *.test 127.0.0.1"],
    )
    page = browser.new_context(ignore_https_errors=True, has_touch=True).new_page()
    page.set_default_timeout(PATIENCE_MS)
    expect.set_options(timeout=PATIENCE_MS)
    page.on("console", complain)
    page.on("pageerror", lambda it: complaints.append(str(it)))
    page.on("dialog", lambda it: complaints.append(f"a script ran: {it.message}"))
    page.on("request", lambda it: it.url.startswith(tuple(ORIGINS)) or complaints.append(it.url))
    try:
        getattr(importlib.import_module(module), scene)(page)
    finally:
        print(page.locator("body").inner_text(), complaints)
    # A form that is filled in slowly is previewed half done, and that may be refused.
    assert all("status of 4" in it and "dry_run=true" in it for it in complaints)
