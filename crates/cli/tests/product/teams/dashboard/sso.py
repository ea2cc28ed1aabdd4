"""Single sign-on, in the browser and from a terminal."""

import os
import subprocess
from pathlib import Path

import provider
from browsing import AWAIT_GO, ORIGINS, URL, allot, apply, button, link, pardon, wait_until
from playwright.sync_api import Page, expect


def sign_in(page: Page, name: str) -> None:
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(provider.PASSWORD)
    button(page, "Go").click()


def terminal(*words: str) -> subprocess.Popen[str]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("ALLOT_", "XDG_"))
    }
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [os.environ["ALLOT"], *words],
        env=environment,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        text=True,
    )


def groups(page: Page) -> None:
    # Playwright runs an event loop in this thread, which Django would take for a misuse.
    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
    Path("secret").write_text("hush\n")
    address = provider.start(f"{URL}/", "hush")
    ORIGINS.append(address)
    settings = {
        "issuer": f"{address}/o",
        "client_id": "allot",
        "client_secret_file": str(Path("secret").absolute()),
        "redirect_url": f"{URL}/",
        "max_age": "12s",
        "groups": {"eyes": {"workspaces": ["vision"]}, "leads": {"projects": ["research"]}},
    }
    apply({"sso": settings})
    for name, theirs, refusal in [
        ("sam", [], "in no group"),
        ("alice", ["eyes"], "is not yours"),
        ("admin", ["eyes"], "is not yours"),
    ]:
        provider.set_groups(name, *theirs)
        page.goto(f"{URL}/#/jobs")
        button(page, "Use single sign-on").click()
        sign_in(page, name)
        expect(page.get_by_role("alert")).to_contain_text(refusal)
        page.context.clear_cookies()
    pardon(403)
    pardon(409)
    page.goto(f"{URL}/?code=planted&state=browser-0")
    expect(page.get_by_role("alert")).to_contain_text("did not begin in this tab")

    apply({"sso": settings | {"adopt_users": True}})
    provider.set_groups("alice", "eyes", "leads")
    page.goto(f"{URL}/#/jobs")
    button(page, "Use single sign-on").click()
    sign_in(page, "alice")
    expect(page.locator("h1")).to_have_text("Jobs")
    expect(link(page, "Admin")).to_be_visible()
    provider.set_groups("alice", "eyes")
    expect(link(page, "Admin")).to_have_count(0)
    assert allot("alice", "whoami")["workspaces"] == ["vision"]

    # Her batch job goes on using Slurm's commands after she has been shut out.
    Path("batch.sh").write_text(f"#!/bin/sh\n{AWAIT_GO}\nsrun echo stepped\n")
    job = allot("alice", "submit batch.sh")["id"]
    provider.revoke("alice")
    expect(page.get_by_role("alert")).to_contain_text("session has ended")
    Path("go").touch()
    allot("admin", f"wait {job}")

    page.context.clear_cookies()
    provider.set_groups("nora@lab.example", "eyes")
    login, other = terminal("login", URL, "--sso"), terminal("login", URL, "--sso")
    assert login.stderr
    page.goto([login.stderr.readline() for _ in range(2)][1].split()[-1])
    sign_in(page, "nora@lab.example")
    code = page.get_by_label("Code").input_value()
    pardon(401)
    assert "has refused" in other.communicate(code)[1], "a code serves only the terminal that asked"
    assert "as nora.lab.example" in login.communicate(code)[0]
    assert "vision" in terminal("whoami").communicate()[0]
    provider.set_groups("nora@lab.example")
    wait_until(lambda: allot("admin", "user show nora.lab.example")["workspaces"] == [])
    provider.revoke("nora@lab.example")
    wait_until(lambda: "sign in again" in terminal("whoami").communicate()[1])
