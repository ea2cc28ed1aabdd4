"""A first day with the dashboard, for each kind of user."""

import os
import re
import subprocess
from pathlib import Path

from browsing import (
    AWAIT_GO,
    MARKUP,
    TOKENS,
    URL,
    allot,
    button,
    complaints,
    confirm,
    enter,
    link,
    pardon,
    submit,
)
from playwright.sync_api import Page, expect


def researcher(page: Page) -> None:
    page.goto(f"{URL}/#/submit")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    pardon(401)
    page.get_by_label("Token").fill(TOKENS["alice"])
    page.keyboard.press("Enter")
    page.evaluate("window.isSamePage = true")

    script = f"echo '{MARKUP}'; until [ -e more ]; do sleep 0.05; done; echo later; {AWAIT_GO}"
    page.get_by_label("Command").fill(script)
    page.get_by_label("Name", exact=True).fill(MARKUP)
    page.get_by_label("Folder").fill(os.getcwd())
    page.get_by_label("Priority").select_option("low")
    page.locator("[name=gpus]").fill("64")
    expect(page.get_by_role("alert")).to_contain_text("64")
    pardon(400)
    page.locator("[name=gpus]").fill("2")
    expect(page.locator(".outcome[aria-busy=false]")).to_contain_text("Starts at once")
    assert allot("alice", "jobs --all") == []
    button(page, "Submit").click()

    title, log = page.locator("h1"), page.get_by_role("log")
    expect(title).to_have_text(f"Job 1 {MARKUP} running")
    expect(log).to_have_text(MARKUP)
    Path("more").touch()
    expect(log).to_have_text(f"{MARKUP} later")
    expect(page.locator("main img, main b")).to_have_count(0)

    urgent = submit("amir", "--gpus 2 -p high --time-limit 1h")
    expect(page.get_by_text(f"Evicted by job {urgent}", exact=True)).to_be_visible()
    expect(page.locator("main")).to_contain_text(re.compile("Starts in (59m|1h)"))
    button(page, "Hold").click()
    expect(title).to_contain_text("held")
    button(page, "Release").click()
    expect(title).to_contain_text("pending")
    button(page, "Cancel").click()
    confirm(page, "Cancel the job")
    expect(title).to_contain_text("cancelled")
    button(page, "Resubmit").click()
    expect(title).to_have_text(f"Job 3 {MARKUP} pending")

    link(page, "Jobs").click()
    expect(page.locator("tbody tr")).to_have_count(3)
    page.get_by_label("Search").press_sequentially("<B>bo")
    expect(page.locator("tbody bdi")).to_have_text([MARKUP] * 2)
    link(page, "Waiting").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    assert page.evaluate("window.isSamePage")
    page.reload()
    expect(page.get_by_label("Search")).to_have_value("<B>bo")
    expect(page.locator("tbody tr")).to_have_count(1)


def quarantine(page: Page) -> None:
    allot("admin", f"node quarantine n-1 --gpu 1 --reason '{MARKUP}'")
    enter(page, "admin")
    link(page, "Map").click()
    expect(page.locator(".legend", has_text="quarantined")).to_be_visible()
    page.goto(f"{URL}/#/nodes/n-1")
    expect(page.locator(".callout")).to_contain_text("GPU 1 is quarantined until it is released")
    expect(page.locator(".callout")).to_contain_text(MARKUP)
    button(page, "Release GPU 1").click()
    expect(page.locator(".callout")).to_have_count(0)
    assert allot("admin", "node show n-1")["quarantines"] == []


def administrator(page: Page) -> None:
    def size() -> float:
        queues = allot("admin", "queue list")
        return next(it for it in queues if it["name"] == "production-pipeline")["size"]["gpus"]

    job = submit("bob", "--gpus 2 -q production-pipeline")
    waiting = submit("bob", "--gpus 2 -q production-pipeline")
    page.goto(f"{URL}/#/enter/{TOKENS['admin']}")
    expect(page.locator(".user")).to_have_text("admin")
    # This must not make the session bob's, who may do none of what follows.
    page.goto(f"{URL}/#/enter/{TOKENS['bob']}")
    link(page, "Admin").click()
    button(page, "Resize").click()
    dialog = page.get_by_role("dialog")
    dialog.locator("[name=size]").fill("4")
    expect(dialog).to_contain_text(f"1 job would start now: {waiting}")
    assert size() == 2
    confirm(page, "Resize")
    assert size() == 4
    expect(page.get_by_role("row", name="production-pipeline")).to_contain_text("4")

    button(page, "Resize").click()
    dialog.locator("[name=size]").fill("2")
    dialog.get_by_label("Force it").check()
    expect(dialog).to_contain_text(re.compile(f"1 job would be evicted: ({job}|{waiting})"))
    page.keyboard.press("Escape")
    assert size() == 4

    button(page, "Bind a workspace").click()
    dialog.get_by_label("Workspace").fill("robots")
    dialog.get_by_label("May use queue production-pipeline").check()
    confirm(page, "Bind")
    robots = page.get_by_role("row", name=re.compile("^robots"))
    button(robots, "Defaults").click()
    dialog.get_by_label("Queue for jobs").select_option("production-pipeline")
    confirm(page, "Save")
    expect(robots).to_contain_text("production-pipeline")

    link(page, "Map").click()
    page.locator(".tile", has_text="n-1").click()
    button(page, "Drain").click()
    confirm(page, "Drain")
    expect(page.locator("h1")).to_have_text("Node n-1 draining")

    link(page, "Usage").click()
    with page.expect_download() as download:
        button(page, "Export CSV").click()
    assert "production-pipeline" in download.value.path().read_text()


def notebook(page: Page) -> None:
    enter(page, "alice")
    link(page, "Notebooks").click()
    button(page, "Start a notebook").click()
    page.get_by_label("Name").fill("lab")
    page.get_by_label("GPUs").fill("1")
    confirm(page, "Start")
    with page.context.expect_page() as opened:
        button(page, "Open").click()
    expect(opened.value.locator("#jp-main-dock-panel")).to_be_visible()
    lab = opened.value.url
    opened.value.close()
    button(page, "Pause").click()
    confirm(page, "Pause")
    button(page, "Resume").click()
    expect(page.get_by_role("dialog")).to_contain_text("evict nobody")
    page.keyboard.press("Escape")

    page.goto(allot("bob", "dashboard")["url"])
    expect(page.locator("#toasts")).to_contain_text("you are signed in as alice")
    pardon(403)
    tab = page.context.new_page()
    tab.goto(lab)
    expect(tab.locator("body")).to_contain_text("This notebook is not running")
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    tab.reload()
    expect(tab.locator("body")).to_contain_text("open only to its owner")


def visitor(page: Page) -> None:
    long = submit("alice", f"--gpus 2 --name {'long-' * 12}")
    submit("alice", "--gpus 2")
    secret = submit("bob", "--name secret")
    page.set_viewport_size({"width": 360, "height": 740})
    enter(page, "alice")
    titles = {
        "": "Allocation main",
        "map": "Map",
        "nodes/n-1": "Node n-1",
        "timeline": "Timeline of default",
        "jobs": "Jobs",
        f"jobs/{long}": "long-long",
        f"jobs/{secret}": f"Job {secret}",
        "submit": "Submit a job",
        "notebooks": "Notebooks",
        "usage": "Use and bills",
        "tokens": "Tokens",
        "admin": "Administration",
        "nowhere": "No such page",
    }
    for path, title in titles.items():
        page.goto(f"{URL}/#/{path}")
        expect(page.locator("h1")).to_contain_text(title)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert "secret" not in page.content(), path
        is_refused = path in ("admin", "nowhere")
        expect(page.get_by_text("This cannot be shown")).to_have_count(int(is_refused))

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_be_focused()
    expect(page.locator(".stat", has_text="Mean GPU load")).to_contain_text("unknown")

    page.route("**/api/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.unroute("**/api/**")
    expect(page.get_by_role("alert")).to_have_count(0)
    complaints[:] = [it for it in complaints if "ERR_FAILED" not in it]

    for token in allot("alice", "token list"):
        subprocess.run(
            [os.environ["ALLOT"], "token", "revoke", token["id"]],
            env=os.environ | {"ALLOT_TOKEN": TOKENS["admin"]},
            check=True,
        )
    expect(page.get_by_role("alert")).to_contain_text("Your session has ended")
    expect(page.locator(".stat")).to_have_count(0)
    pardon(401)
