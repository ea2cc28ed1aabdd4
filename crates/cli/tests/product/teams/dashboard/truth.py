"""The dashboard is never wrong: not with a second user at work, nor on a connection that hangs."""

import os
import re
from pathlib import Path

from browsing import (
    AWAIT_GO,
    TOKENS,
    URL,
    allot,
    apply,
    button,
    complaints,
    confirm,
    enter,
    link,
    pardon,
    row,
    running,
    submit,
    visit,
    wait_until,
)
from playwright.sync_api import Page, Route, expect

OUTDATED = "Things have changed since that preview"
QUEUE = "production-pipeline"


def previews(page: Page) -> None:
    def queues() -> list[str]:
        return [it["name"] for it in allot("admin", "queue list")]

    dialog = page.get_by_role("dialog")
    allot("admin", f"workspace set speech --default-queue {QUEUE}")
    first = running("bob", "--gpus 2")
    enter(page, "admin")
    visit(page, "admin", "main")
    button(row(page, QUEUE).first, "Resize").click()
    dialog.get_by_label("Size").fill("many")
    expect(dialog.locator(".field", has_text="Size")).to_contain_text("many")
    expect(dialog).not_to_contain_text("column")
    pardon(400)
    dialog.get_by_label("Size").fill("1")
    expect(dialog).to_contain_text(f"could never start again, once stopped: {first}")
    expect(dialog).to_contain_text(f"no longer its queue's, until it ends: {first}")
    confirm(page, "Resize")
    visit(page, "nodes/n-2", "n-2")
    expect(page.locator(".portrait")).to_have_attribute(
        "title", re.compile(f"of main / default in use by main / {QUEUE}")
    )

    visit(page, "admin", "main")
    button(page.get_by_role("row", name=re.compile("^speech")), "Queues").click()
    dialog.get_by_label(f"May use queue {QUEUE}").uncheck()
    expect(dialog).to_contain_text("The default of workspace speech would lead nowhere")
    page.keyboard.press("Escape")
    button(row(page, QUEUE).first, "Delete").click()
    expect(dialog).to_contain_text("tick “Force it”")
    dialog.get_by_label("Force it").check()
    expect(dialog).to_contain_text(f"1 job would be cancelled: {first}")
    second = submit("bob", "--hold")
    third = submit("bob", f"-q default --after {second}")
    button(dialog, "Delete").click()
    expect(dialog).to_contain_text(OUTDATED)
    assert QUEUE in queues()
    expect(dialog).to_contain_text(f"3 jobs would be cancelled: {first}, {second}, {third}")
    confirm(page, "Delete")
    expect(page.locator("#toasts")).to_contain_text(f"3 jobs cancelled: {first}, {second}, {third}")

    button(page, "New queue").click()
    dialog.get_by_label("Name").fill("new")
    dialog.get_by_label("Size").fill("1")
    expect(button(dialog, "Create")).to_be_enabled()
    allot("pat", "queue create new --allocation main --cpus 2")
    button(dialog, "Create").click()
    expect(dialog.locator(".field", has_text="Name")).to_contain_text("exists already")
    page.keyboard.press("Escape")

    button(page.get_by_role("row", name=re.compile("^new")), "Resize").click()
    expect(dialog.get_by_label("In", exact=True)).to_have_value("cpus")
    dialog.get_by_label("Size").fill("3")
    confirm(page, "Resize")
    assert allot("admin", "queue show new --allocation main")["size"]["cpus"] == 3
    button(page.get_by_role("row", name=re.compile("^new")), "Resize").click()
    dialog.get_by_label("Size").fill("4")
    expect(button(dialog, "Resize")).to_be_enabled()
    allot("pat", "queue delete new --allocation main")
    button(dialog, "Resize").click()
    expect(dialog).to_contain_text("has been deleted")
    assert "new" not in queues()
    page.go_back()
    expect(dialog).to_have_count(0)
    pardon(409)

    visit(page, "admin", "main")
    button(page, "Bind a workspace").click()
    dialog.get_by_label("Workspace").fill("ads")
    expect(dialog).to_contain_text("now ads, speech and vision")


def evictions(page: Page) -> None:
    dialog = page.get_by_role("dialog")
    enter(page, "alice")
    visit(page, "notebooks", "Notebooks")
    button(page, "Start a notebook").click()
    dialog.get_by_label("GPUs").fill("2")
    expect(dialog.locator("[aria-busy=false]")).to_contain_text("evict nobody")
    victim = running("amir", "--gpus 2 -p low")
    button(dialog, "Start").click()
    expect(dialog).to_contain_text(OUTDATED)
    expect(dialog).to_contain_text(f"evict {victim}")
    assert allot("alice", "notebook list") == []

    held = submit("alice", "--gpus 2 --hold")
    child = submit("alice", f"--after {held}")
    visit(page, f"jobs/{held}", "held")
    for verb, effect in [
        ("Release", f"evict {victim}"),
        ("Resubmit", f"evict {victim}"),
        ("Cancel", f"too: {child}"),
    ]:
        button(page, verb).click()
        expect(dialog).to_contain_text(effect)
        page.keyboard.press("Escape")

    waiter = submit("alice", "--gpus 2 -p low")
    visit(page, f"jobs/{waiter}", "pending")
    button(page, "Change").click()
    dialog.get_by_label("Priority").select_option("high")
    dialog.get_by_label("Time limit").fill("2h")
    expect(dialog).to_contain_text(f"evict {victim}")
    confirm(page, "Change it")
    expect(page.locator("h1")).to_contain_text("running")
    assert allot("alice", f"status {waiter}")["time_limit"] == 7200


def staleness(page: Page) -> None:
    running("alice", "--gpus 2 --time-limit 10m")
    waiter = submit("alice", "--gpus 2")
    enter(page, "alice")
    visit(page, "jobs", "Jobs")
    visit(page, "nodes/n-1", "n-1")
    page.locator(".plot").first.tap()
    expect(page.locator(".chart .legend b").first).to_be_visible()
    page.go_back()
    expect(row(page, "starts in")).to_be_visible()
    for _ in range(20):
        submit("amir", "--hold")
    expect(page.locator("tbody tr")).to_have_count(22)

    page.set_viewport_size({"width": 360, "height": 500})
    page.mouse.wheel(0, 5000)
    is_hanging, hung = True, []

    def hang(route: Route) -> None:
        if is_hanging:
            hung.append(route)
        else:
            route.continue_()

    page.route(re.compile("/api/|/healthz"), hang)
    banner = page.locator(".staleness [role=alert]")
    expect(banner).to_contain_text("Not live")
    expect(banner).to_be_in_viewport()
    assert page.evaluate("scrollY") > 0
    before = page.locator("tbody").inner_text()
    expect(banner).to_contain_text("does not answer")
    assert page.locator("tbody").inner_text() == before
    allot("alice", f"cancel {waiter}")
    # The requests that have hung are never answered.
    is_hanging = False
    expect(banner).to_have_count(0)
    expect(row(page, "cancelled")).to_be_visible()


def figures(page: Page) -> None:
    def stat(label: str) -> str:
        return f".stat:has(.label:text-is('{label}'))"

    held = submit("alice", "--hold")
    submit("alice", f"--after {held}")
    enter(page, "alice")
    expect(page.locator(f"{stat('Waiting')} strong")).to_have_text("2")
    visit(page, "timeline?queue=default", "default")
    expect(page.get_by_text("out of line")).to_contain_text("2 jobs")
    expect(page.get_by_text("Nobody waits")).to_have_count(0)

    owner = running("alice", "--gpus 1 --name owner --time-limit 1h")
    gang = submit("amir", "--gpus 2 --time-limit 1h")
    visit(page, "", "main")
    expect(page.locator(stat("GPUs in use"))).to_contain_text("2 free, 1 reserved")
    visit(page, "map", "Map")
    expect(page.locator(".tile", has_text="n-1").locator("title")).to_have_text(
        [
            f"GPU 0: in use, job {owner} (owner) of alice, kept for job {gang} (sh) of amir",
            f"GPU 1: reserved, kept for job {gang} (sh) of amir",
        ]
    )
    allot("amir", f"cancel {gang}")

    stubborn = f"trap : TERM; touch trapped; {AWAIT_GO}"
    guest = allot(
        "alice", f"submit -q shared --gpus 2 --grace 1m --time-limit 1h -- sh -c '{stubborn}'"
    )["id"]
    wait_until(Path("trapped").exists)
    for _ in range(13):
        submit("alice", "--cpus 0.1")
    visit(page, "timeline?queue=default", "default")
    expect(page.locator(".lanes")).to_contain_text("and 2 more running")
    submit("bob", f"-q {QUEUE} --gpus 2 --time-limit 10m")
    visit(page, f"timeline?queue={QUEUE}", QUEUE)
    lane = page.locator(".lane", has_text=re.compile(f"^{guest} "))
    expect(lane).to_contain_text(re.compile("evicted now, and restarts in (9|10|11)m"))

    apply(
        {
            "allocations": [
                {
                    "name": "main",
                    "queues": [{"name": f"q{it}", "size": {"cpus": 1}} for it in range(12)],
                }
            ]
        }
    )
    visit(page, "?range=day", "main")
    expect(page.locator("td .swatch")).to_have_count(15)
    assert (
        len(
            set(
                page.locator("td .swatch").evaluate_all(
                    "all => all.map(it => getComputedStyle(it).backgroundColor)"
                )
            )
        )
        == 15
    )
    expect(page.locator(".times b").first).to_be_visible()
    visit(page, "?range=month", "main")
    width = page.locator(".fill.area").first.evaluate("it => it.getBBox().width")
    assert width < 1000 * 600 / (31 * 86_400 / 12), "only the minutes of this test are filled"

    visit(page, "usage?from=2026-02-30", "Use and bills")
    expect(page.get_by_role("alert")).to_contain_text("is not a date")
    page.get_by_label("From").fill("2020-01-01")
    page.get_by_label("Until").fill("2020-01-02")
    assert "2020" not in page.url
    button(page, "Show").click()
    expect(page.locator("h1")).to_contain_text("from 2020-01-01 until 2020-01-02")
    expect(page.get_by_text("Nothing was used")).to_be_visible()


def forms(page: Page) -> None:
    def field(label: str) -> str:
        return f".field:has(> span:text-is('{label}'))"

    allot("admin", "workspace set vision --default-queue shared")
    enter(page, "alice")
    link(page, "Submit a job").click()
    expect(page.get_by_label("Priority").locator("option")).to_have_text(
        ["Default", "shared-medium", "shared-low"]
    )
    Path("settings").write_text("WORD=sourced")
    page.get_by_label("Command").fill(
        f'source {os.getcwd()}/settings; echo "$WORD $A $PWD"; exit $ALLOT_ARRAY_INDEX'
    )
    page.get_by_label("Time limit").fill("soon")
    expect(page.locator(field("Time limit"))).to_contain_text("soon")
    pardon(400)
    page.get_by_label("Time limit").fill("")
    page.get_by_label("Variables").fill("A")
    expect(page.locator(field("Variables"))).to_contain_text("not NAME=value")
    page.get_by_label("Variables").fill('export A="b c"\n')
    page.get_by_label("Folder").fill("~/.")
    page.get_by_label("Array").fill("0-2")
    expect(page.locator(".outcome[aria-busy=false]")).to_contain_text("Starts at once")

    page.go_back()
    page.go_forward()
    expect(page.get_by_label("Array")).to_have_value("0-2")
    for user, array in [("amir", ""), ("alice", "0-2")]:
        page.context.clear_cookies()
        page.evaluate("dispatchEvent(new Event('allot-refresh'))")
        page.get_by_label("Token").fill(TOKENS[user])
        page.keyboard.press("Enter")
        expect(page.locator(".user")).to_have_text(user)
        expect(page.get_by_label("Array")).to_have_value(array)
    pardon(401)
    button(page, "Submit").dblclick()
    expect(page.locator("h1")).to_contain_text("failed")
    expect(page.get_by_role("log")).to_contain_text("sourced b c /")
    expect(page.get_by_role("heading", name=re.compile("Log of 1_[12]"))).to_be_visible()
    link(page, "failed 2").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    button(page, "Resubmit").dblclick(delay=150)
    expect(page.locator("h1")).to_contain_text("Job 2")
    assert {it["id"][0] for it in allot("alice", "jobs --all")} == {"1", "2"}

    array = submit("alice", "--array 0-4%1")
    visit(page, "jobs", "Jobs")
    page.get_by_label("Search").fill(f"{array}_3")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody a").click()
    link(page, array).click()
    expect(page.locator("h1")).to_contain_text("running")
    button(page, "Hold").dblclick(delay=150)
    expect(link(page, "of which 4 held")).to_be_visible()
    button(page, "Release").click()
    expect(link(page, "of which 4 held")).to_have_count(0)
    button(page, "Cancel").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        "5 members will go: 4 waiting, and 1 running"
    )
    confirm(page, "Cancel the array")
    expect(link(page, "cancelled 5")).to_be_visible()


TRAINING = """
import os, sys
from tqdm import tqdm, trange
if os.environ["ALLOT_WORKER"] == "0":
    os.execvp("sleep", ["sleep", "600"])
for number in range(700):
    print("line", number, flush=True)
for epoch in trange(10, desc="epochs", mininterval=0, ncols=90):
    for _ in trange(1200, desc="steps", mininterval=0, miniters=1, leave=False, ncols=90):
        pass
    tqdm.write(f"epoch {epoch} is done", file=sys.stderr)
print("\\x1b]0;title\\x07\\x1b(B\\x1b[?25l\\x1b[1;31mTraceback\\x1b[0m: xx\\b\\bok", flush=True)
sys.exit(3)
"""


def logs(page: Page) -> None:
    Path("train.py").write_text(TRAINING)
    job = allot("admin", f"submit -w speech --workers 2 -- {os.environ['PYTHON']} train.py")["id"]
    wait_until(lambda: allot("admin", f"status {job}")["state"] == "failed")
    enter(page, "admin")
    visit(page, f"jobs/{job}", "failed")
    expect(page.get_by_label("Worker")).to_have_value("1")
    log = page.get_by_role("log")
    lines = [it.strip() for it in log.inner_text().splitlines() if it.strip()]
    assert lines[-12:-2] == [f"epoch {it} is done" for it in range(10)], lines[-15:]
    assert lines[-2].startswith("epochs: 100%") and lines[-1] == "Traceback: ok", lines[-3:]
    expect(log.locator(".ansi-2")).to_have_text("Traceback")
    assert "line 0" not in lines
    button(page, "Show earlier lines").click()
    expect(log).to_contain_text("line 0 line 1 ")
    page.get_by_label("Find in the log").fill("LINE 69")
    expect(page.get_by_text("11 lines found in the whole log")).to_be_visible()


CONTRAST = """(badge) => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (...colours) => {
    for (const colour of colours) (canvas.fillStyle = colour), canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((it) => ((it / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return Math.min(...["blue", "green", "amber", "red", "violet", "grey"].map((tone) => {
    badge.className = `badge ${tone}`;
    const { color, backgroundColor } = getComputedStyle(badge);
    const [text, ground] = [light(color), light(getComputedStyle(document.body).backgroundColor, backgroundColor)];
    return Math.max(text / ground, ground / text);
  }));
}"""


def looks(page: Page) -> None:
    price = {"currency": "EUR", "gpu_hour": 999_999_999, "cpu_hour": 999_999_999}
    apply(
        {
            "allocations": [
                {
                    "name": "main",
                    "price": price,
                    "queues": [{"name": "long" * 20, "size": {"cpus": 1}}],
                }
            ]
        }
    )
    enter(page, "admin")
    visit(page, "usage", "Use and bills")
    assert page.locator(".stat", has_text="Bill").evaluate("it => it.scrollWidth <= it.clientWidth")
    visit(page, "nodes/n-1", "n-1")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.locator("h1 .badge").evaluate(CONTRAST) >= 4.5, scheme
    page.set_viewport_size({"width": 360, "height": 740})
    for path, title in [
        ("timeline", "Timeline"),
        ("admin", "main"),
        ("users", "Users"),
        ("tokens", "Tokens"),
        ("", "main"),
    ]:
        visit(page, path, title)
        assert page.locator("main button").evaluate_all(
            "all => all.every(it => it.getBoundingClientRect().right <= 360)"
        ), path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def failover(page: Page) -> None:
    """The browser is on the standby, and the job is a pod."""
    enter(page, "admin")
    link(page, "Submit a job").click()
    page.get_by_label("Command").fill("n=0; while sleep 0.2; do n=$((n + 1)); echo tick $n; done")
    page.get_by_label("Shell").select_option("sh")
    page.get_by_label("CPUs").fill("0.1")
    button(page, "Submit").click()
    log = page.get_by_role("log")
    expect(log).to_contain_text("tick 3")
    leader = allot("admin", "server status")["pid"]
    assert leader == int(os.environ["LEADER"])
    os.kill(leader, 9)
    wait_until(lambda: allot("admin", "server status")["pid"] != leader)
    expect(log).to_contain_text(f"tick {len(log.inner_text().splitlines()) + 15}")
    lines = log.inner_text().splitlines()
    assert lines == [f"tick {it + 1}" for it in range(len(lines))]
    expect(page.locator(".staleness")).to_be_empty()
    button(page, "Cancel").click()
    confirm(page, "Cancel the job")
    expect(page.locator("h1")).to_contain_text("cancelled")
    assert page.url.startswith(URL)
    complaints[:] = [it for it in complaints if "Failed to load resource" not in it]
