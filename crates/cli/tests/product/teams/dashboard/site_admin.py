"""Running a site from the dashboard."""

import os
import re
import subprocess

from browsing import (
    ORIGINS,
    TOKENS,
    URL,
    allot,
    apply,
    button,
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
from playwright.sync_api import Page, expect


def team(page: Page) -> None:
    dialog = page.get_by_role("dialog")
    apply({"nodes": [{"name": "spare", "gpus": 2}]})
    allot("admin", "node drain spare")
    enter(page, "admin")
    link(page, "Admin").click()
    button(row(page, "spare"), "Undrain").click()
    expect(row(page, "spare")).to_have_count(0)
    button(page, "New allocation").click()
    dialog.get_by_label("Name").fill("robotics")
    dialog.get_by_label("Or these nodes").fill("spare")
    confirm(page, "Create")
    link(page, "robotics").click()
    expect(page.locator("h1")).to_contain_text("robotics")
    button(page, "Bind a workspace").click()
    dialog.get_by_label("Workspace").fill("arms")
    confirm(page, "Bind")

    link(page, "Users").click()
    button(page, "New user").click()
    dialog.get_by_label("Name").fill("alice")
    button(dialog, "Create").click()
    expect(dialog).to_contain_text("exists already")
    dialog.get_by_label("Name").fill("rita")
    dialog.get_by_label("Unix account").fill("man" if os.geteuid() == 0 else "")
    dialog.get_by_label("Member of workspace arms").check()
    confirm(page, "Create")
    link(page, "Tokens").click()
    button(page, "New token").click()
    dialog.get_by_label("For user").fill("rita")
    dialog.get_by_label("A token of yours").fill(TOKENS["admin"])
    button(dialog, "Create").click()
    TOKENS["rita"] = page.locator("[name=token]").input_value()
    confirm(page, "Done")
    job = running("rita", "--gpus 1")
    assert allot("rita", f"status {job}")["allocation"] == "robotics"

    link(page, "Users").click()
    button(row(page, "rita"), "Change").click()
    dialog.get_by_label("Administrator of project research").check()
    allot("admin", "user set rita -w arms,ads")
    confirm(page, "Save")
    rita = allot("rita", "whoami")
    assert (rita["workspaces"], rita["projects"]) == (["ads", "arms"], ["research"])
    link(page, "Tokens").click()
    button(row(page, "rita"), "Revoke").click()
    confirm(page, "Revoke")
    link(page, "Audit").click()
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("Revoked token .* of rita"))

    visit(page, "nodes/spare", "spare")
    expect(page.get_by_role("row", name=re.compile("^0 "))).to_contain_text(f"{job} sh · rita")
    button(page, "Quarantine").click()
    dialog.get_by_label("What").select_option("1")
    confirm(page, "Quarantine")
    visit(page, "admin", "Administration")
    expect(row(page, "spare")).to_contain_text("1 GPU quarantined")


def budgets(page: Page) -> None:
    dialog = page.get_by_role("dialog")
    first = running("alice", "--gpus 1")
    enter(page, "admin")
    link(page, "Usage").click()
    button(page, "New budget").click()
    dialog.get_by_label("Name").fill("vision")
    dialog.get_by_label("Amount").fill("0.00001")
    expect(dialog).to_contain_text("0.00001 GPU hours a month for workspace vision")
    expect(dialog).to_contain_text("has spent the budget")
    confirm(page, "Save")
    expect(row(page, "workspace vision")).to_contain_text("spent")
    second = submit("amir", "--gpus 1")
    visit(page, f"jobs/{second}", "pending")
    expect(page.locator("main")).to_contain_text("Workspace vision has spent the budget")
    link(page, "Overview").click()
    link(page, "1 budget spent").click()
    button(row(page, "workspace vision"), "Remove").click()
    expect(dialog).to_contain_text(f"would start now: {second}")
    confirm(page, "Remove")
    wait_until(lambda: allot("amir", f"status {second}")["state"] == "running")
    assert len(allot("alice", f"status {first}")["attempts"]) == 1


def wildcard(page: Page) -> None:
    """The server speaks TLS, and notebooks have names under another domain."""
    domain = f"notebooks.test:{URL.rpartition(':')[2]}"
    apply({"notebooks": {"url": f"https://*.{domain}"}})
    ORIGINS.append("https://")
    enter(page, "alice")
    assert all(it["secure"] for it in page.context.cookies())
    link(page, "Notebooks").click()
    button(page, "Start a notebook").click()
    confirm(page, "Start")
    with page.context.expect_page() as opened:
        button(page, "Open").click()
    expect(opened.value.locator("#jp-main-dock-panel")).to_be_visible()
    assert f".{domain}/" in opened.value.url

    link(page, "Submit a job").click()
    page.get_by_label("Command").fill("id -un")
    button(page, "Submit").click()
    own = subprocess.check_output(["id", "-un"], text=True).strip()
    expect(page.get_by_role("log")).to_have_text("daemon" if own == "root" else own)
    button(page, "Sign out").click()
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("wrong")
    pardon(401)
