"""Stands in for a training program, with a worker process that must outlive its save."""

import os
import signal
import sys
import time


def note(event: str) -> None:
    print(event, flush=True)
    if "--only-print" not in sys.argv:
        with open("events", "a") as events:
            print(event, file=events)


worker = os.fork()
if worker == 0:
    # As a data loader's does, it catches the signal only to die of it.
    if "--no-term" not in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    time.sleep(1000)

received: list[int] = []
for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
    signal.signal(number, lambda number, _: received.append(number))
if "--no-term" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
with open("ready", "a") as ready:
    print("ready", file=ready)
while not received:
    time.sleep(0.02)
note("saving")
time.sleep(1)
if os.waitpid(worker, os.WNOHANG)[0] == 0:
    os.kill(worker, signal.SIGKILL)
    note(" ".join(["saved after", *(signal.Signals(number).name for number in received)]))
else:
    note("lost its worker")
