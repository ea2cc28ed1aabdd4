# Two teams with a node each, whose work comes in bursts.
#   allot sim compare examples/teams.yaml --vary borrow=false,true --vary order=fifo,fair --report teams.html
nodes:
  - {name: n, count: 2, gpus: 8, gpu_model: a100, cpus: 64, memory: 512Gi}

allocations:
  - name: main
    queues:
      - {name: vision, nodes: [n-1], workspaces: [vision]}
      - {name: speech, nodes: [n-2], workspaces: [speech]}

workspaces:
  - {name: vision, default_queue: vision}
  - {name: speech, default_queue: speech}

jobs:
  - {name: sweep, workspace: vision, user: sweeper, gpus: 1, array: 0-47, duration: 50m, checkpoint_every: 15m}
  - {name: debug, at: 20m, workspace: vision, user: debugger, gpus: 1, duration: 10m}
  - {name: asr, at: 70m, workspace: speech, gpus: 8, duration: 1h}
  - {name: tts, at: 4h, workspace: speech, gpus: 4, array: 0-5, duration: 1h, checkpoint_every: 15m}
