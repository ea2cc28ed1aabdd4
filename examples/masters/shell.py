"""A distributed shell: runs one command on every node of its queue, and prints what each said.

allot run --master --retries 2 -- python shell.py 'uname -a'
"""

import sys

import allot

if len(sys.argv) != 2:
    sys.exit("give one shell command")
master, command = allot.Master(), sys.argv[1]
children = [master.start(command, key=node, nodes=[node], cpus=0.1) for node in master.nodes()]
failures = 0
for child in master.as_ended(children):
    for line in master.logs(child):
        print(f"{child.name}: {line}", end="", flush=True)
    if child.state != "succeeded":
        print(f"{child.name} ended as {child.state}: {child.reason}", flush=True)
        failures += 1
sys.exit(1 if failures else 0)
