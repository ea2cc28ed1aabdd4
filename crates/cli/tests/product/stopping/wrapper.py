"""Runs a command twice, and at SIGTERM kills it, as launchers do once their own patience ends."""

import signal
import subprocess
import sys

for _ in range(2):
    child = subprocess.Popen(sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda *_, child=child: (child.kill(), sys.exit(1)))
    child.wait()
