"""Runs the installed client against real servers. ALLOT names the binary.

`InsideTest` uses the server of ALLOT_HOME, so that it can be run on each executor.
"""

import contextlib
import json
import os
import pty
import subprocess
import sys
import tempfile
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import allot

AWAIT_GO = "until [ -e go ]; do sleep 0.02; done"


def run(*words: str) -> str:
    return subprocess.run(
        [os.environ["ALLOT"], *words], check=True, capture_output=True, text=True
    ).stdout


class ClientTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        own = {"ALLOT_HOME": str(self.folder / "home"), "ALLOT_URL": "", "ALLOT_TOKEN": ""}
        self.enterContext(mock.patch.dict(os.environ, own))
        (self.folder / "c.yaml").write_text("nodes: [{name: n1, gpus: 1}]")
        run("server", "start", "--config", str(self.folder / "c.yaml"))
        self.addCleanup(run, "server", "stop")
        self.addCleanup(self.end_all_jobs)
        self.client = allot.Client()

    def end_all_jobs(self) -> None:
        run("server", "start")
        for job in list(self.client.jobs()):
            self.client.wait(self.client.cancel(job))

    def test_a_job_runs_in_the_callers_folder_with_its_environment(self) -> None:
        self.enterContext(contextlib.chdir(self.folder))
        self.enterContext(mock.patch.dict(os.environ, {"KEY": "own", "CUDA_VISIBLE_DEVICES": "7"}))
        script = "echo first; pwd -P; echo $KEY$MORE$CUDA_VISIBLE_DEVICES"
        job = self.client.wait(self.client.submit(script, env=os.environ))
        self.assertEqual(list(self.client.logs(job, tail=2)), [f"{os.getcwd()}\n", "own\n"])
        copy = self.client.wait(self.client.resubmit(job, env={**os.environ, "MORE": "!"}))
        self.assertEqual(list(self.client.logs(copy, tail=1)), ["own!\n"])
        self.assertEqual(copy.raw["env_names"], ["MORE"])

    def test_a_snapshot_has_the_same_files_as_the_command_lines(self) -> None:
        project = self.folder / "project"
        names = "a.log keep.log top sub/top sub/cache/x a/b/c.tmp a/c.tmp d/f #x [y] é.py build"
        for name in names.split():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(name)
        rules = "\ufeff*.log \r\n!keep.log\n/top\na/**/c.tmp\nd/**\n\\#x\n\\[y]\n#é.py\nbuild/\n"
        (project / ".gitignore").write_text(rules)
        (project / "sub/.allotignore").write_text("cache/")
        (project / "link").symlink_to("../c.yaml")
        self.enterContext(contextlib.chdir(project))
        script = "find . | sort; readlink link"
        job = self.client.submit(script, snapshot=True, hold=True)
        expected = run("run", "--snapshot", "--", "sh", "-c", script)
        (project / "late").touch()
        run("release", job.id)
        self.assertEqual("".join(self.client.logs(job, follow=True)), expected)
        self.assertIn("./keep.log\n", expected)
        self.assertNotIn("a.log", expected)

    def test_a_job_is_entered_fed_and_copied_from(self) -> None:
        data = bytes(range(256)) * 10_000
        (self.folder / "sent").write_bytes(data)
        job = self.client.submit(
            "mkdir out; cat >out/fed; echo done", stdin=True, workdir=self.folder
        )
        ran = self.client.exec(job, "cat; echo $ALLOT_JOB_ID >&2; exit 3", input=data)
        self.assertEqual((ran.returncode, ran.stdout == data, ran.stderr), (3, True, b"1\n"))
        self.client.send_input(job, data)
        self.client.upload(job, self.folder / "sent", "out")
        self.client.send_input(job, b"end", last=True)
        self.assertEqual(self.client.wait(job).state, "succeeded")
        copy = self.client.download(job, "out", self.folder / "copy")
        self.assertTrue((copy / "sent").read_bytes() == data)
        self.assertTrue(self.client.download(job, "out/fed", copy).read_bytes() == data + b"end")
        stamped = "".join(self.client.logs(job, timestamps=True))
        self.assertEqual(stamped, run("logs", job.id, "--timestamps"))

    def test_a_job_takes_numbers_and_a_timedelta_and_names_what_it_cannot_take(self) -> None:
        argv = ("sh", "-c", "echo $SEED $0 $1", 0.5, Path("a/b"))
        job = self.client.submit(argv, env={"SEED": 7}, time_limit=timedelta(days=1, seconds=1.5))
        self.assertEqual(list(self.client.logs(job, follow=True)), ["7 0.5 a/b\n"])
        self.assertEqual(job.raw["time_limit"], 86401.5)
        with self.assertRaisesRegex(TypeError, r"env\['KEY'\] has None"):
            self.client.submit("true", env={"KEY": None})
        with self.assertRaisesRegex(TypeError, "cannot be sent; give text"):
            self.client.submit("true", gpus={1})

    def test_a_sweep_takes_numbers(self) -> None:
        sweep = self.client.submit(
            ["echo", "{lr}", "{n}"], grid={"n": range(2)}, params=[{"lr": 0.1}]
        )
        self.client.wait(sweep)
        self.assertEqual(list(self.client.logs(f"{sweep.id}_1")), ["0.1 1\n"])

    def test_a_job_is_changed_reached_and_followed_by_its_events(self) -> None:
        greeter = (
            "import os, socket; s = socket.create_server(('127.0.0.1', 0)); "
            "print(s.getsockname()[1]); c, _ = s.accept(); c.sendall(b'hello'); c.recv(1)"
        )
        job = self.client.submit([sys.executable, "-c", greeter], time_limit="1m")
        port = int(next(self.client.logs(job, follow=True)))
        self.assertEqual(self.client.update(job, time_limit="1h").raw["time_limit"], 3600)
        with self.assertRaises(allot.Error):
            self.client.connect(job, port, worker=1)
        with self.client.connect(job, port) as stream:
            self.assertEqual(stream.recv(5), b"hello")
        events = list(self.client.events(job, follow=True))
        states = [event["state"] for event in events]
        self.assertEqual(states, ["pending", "starting", "running", "succeeded"])
        self.assertEqual(list(self.client.events(after=events[1]["id"])), events[2:])

    def test_a_job_is_followed_through_an_eviction_and_a_restart(self) -> None:
        script = f"echo é $ALLOT_ATTEMPT; {AWAIT_GO}; printf end; exit 3"
        guest = self.client.submit(script, queue="shared", gpus=1, workdir=self.folder)
        self.assertEqual((guest.queue, guest.priority), ("shared", "shared-medium"))
        lines = self.client.logs(guest, follow=True)
        self.assertEqual(next(lines), "é 1\n")

        owner = self.client.submit(["true"], priority="high", gpus=1)
        self.assertEqual(self.client.wait(owner).state, "succeeded")
        self.assertEqual(next(line for line in lines if line.startswith("é")), "é 2\n")
        run("server", "stop")
        (self.folder / "go").touch()
        run("server", "start")
        self.assertEqual(list(lines), ["end"])
        ended = self.client.wait(guest.id)
        self.assertEqual((ended.state, ended.exit_code), ("failed", 3))

    def test_jobs_are_listed_over_pages_and_cancelled(self) -> None:
        array = self.client.submit("true", array="0-1000", hold=True, name="many")
        lone = self.client.submit("true", hold=True, after_any=[array])
        self.assertEqual(len({job.id for job in self.client.jobs(name="many")}), 1001)
        with self.assertRaises(TimeoutError):
            self.client.wait(lone, timeout=0)
        self.assertEqual(self.client.cancel(array).state, "cancelled")
        self.assertEqual([job.id for job in self.client.jobs()], [lone.id])
        self.assertEqual(len(list(self.client.jobs(state="cancelled"))), 1001)
        self.assertEqual(len(list(self.client.jobs(live=False))), 1002)

    def test_refusals_and_outages_are_told_apart(self) -> None:
        with self.assertRaisesRegex(allot.Error, "did you mean `gpus`") as refusal:
            self.client.submit("true", gpu=1)
        self.assertEqual(refusal.exception.code, "invalid")
        url = json.loads(run("--json", "server", "status"))["url"]
        self.assertEqual(list(allot.Client(url, run("token", "create")).jobs()), [])
        with self.assertRaises(allot.Error) as refusal:
            allot.Client(url, "wrong").status("1")
        self.assertEqual(refusal.exception.code, "unauthorized")
        run("server", "stop")
        with self.assertRaisesRegex(allot.Unavailable, "no server is running"):
            allot.Client(patience=0).status("1")


class InsideTest(unittest.TestCase):
    """It uses only what BusyBox has."""

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(self.folder))
        self.client = allot.Client()

    def expect(self, terminal: allot.Terminal, keys: str, wanted: bytes) -> None:
        terminal.write(keys)
        shown = b""
        while wanted not in shown:
            self.assertTrue(more := terminal.read(60), shown)
            shown += more

    def exit_code(self, terminal: allot.Terminal, keys: str) -> int | None:
        terminal.write(keys)
        while terminal.read(60):
            pass
        return terminal.returncode

    def test_a_snapshot_is_entered_and_files_go_in_and_come_out(self) -> None:
        data = bytes(range(256)) * 10_000
        Path("train.sh").write_text(f"mkdir out; echo old >out/code; {AWAIT_GO}")
        job = self.client.submit(["sh", "train.sh"], snapshot=True, hold=True, cpus=0.1)
        Path("train.sh").write_text("exit 1")
        run("release", job.id)
        script = "until [ -d out ]; do sleep 0.02; done; cat; echo bad >&2; exit 3"
        ran = self.client.exec(job, script, input=data)
        self.assertEqual((ran.returncode, ran.stdout == data, ran.stderr), (3, True, b"bad\n"))
        Path("sent").write_bytes(data)
        self.client.upload(job, "sent", "out")
        self.assertTrue(self.client.download(job, "out/sent", "early").read_bytes() == data)
        # The worker may exit before the command is seen to.
        with contextlib.suppress(allot.Error):
            self.client.exec(job, ["touch", "go"])
        self.assertEqual(self.client.wait(job).state, "succeeded")
        copy = self.client.download(job, "out")
        self.assertEqual((copy / "code").read_text(), "old\n")
        self.assertTrue((copy / "sent").read_bytes() == data)
        with self.assertRaisesRegex(allot.Error, "no terminal"):
            self.client.attach(job)

    def test_a_terminal_is_left_returned_to_and_opened_beside_a_job(self) -> None:
        job = self.client.submit(["sh"], pty=True, cpus=0.1, env={"PS1": "prompt> "})
        is_resized = "until [ \"$(stty size)\" = '44 99' ]; do sleep 0.02; done; echo $((6 * 7))\r"
        with self.client.attach(job) as terminal:
            self.expect(terminal, "", b"prompt> ")
            terminal.resize(44, 99)
            self.expect(terminal, f"kept=memory; {is_resized}", b"42\r\n")

        with self.client.exec_terminal(job, ["sh"], size=(20, 77)) as beside:
            self.expect(beside, "", b"prompt> ")
            self.expect(beside, is_resized.replace("44 99", "20 77"), b"42\r\n")
            beside.resize(44, 99)
            self.expect(beside, is_resized, b"42\r\n")
            self.assertEqual(self.exit_code(beside, "exit 3\r"), 3)

        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        os.write(ours, b"echo $kept kept; sleep 1; exit 9\n")
        script = f"import allot, sys; sys.exit(allot.Client().attach({job.id}).interact())"
        ran = subprocess.run(
            [sys.executable, "-c", script], stdin=theirs, stdout=subprocess.PIPE, check=False
        )
        self.assertEqual((ran.returncode, b"memory kept" in ran.stdout), (9, True), ran.stdout)

    def test_a_closed_terminal_no_longer_keeps_its_job(self) -> None:
        script = "echo here; sleep 600"
        job = self.client.submit(script, pty=True, cpus=0.1, grace="1s", detach_timeout="3s")
        with self.client.attach(job) as terminal:
            self.expect(terminal, "", b"here")
            with self.assertRaises(TimeoutError):
                while terminal.read(0):
                    pass
        self.assertIn("nobody attached", self.client.wait(job, 60).reason or "")


if __name__ == "__main__":
    unittest.main()
