# A morning on two nodes: borrowing, reclaim, backfill and a node that falls silent.
#   allot sim run examples/scenario.yaml
nodes:
  - {name: n, count: 2, gpus: 8, gpu_model: a100, cpus: 64, memory: 512Gi}

allocations:
  - name: main
    workspaces: [vision, speech]
    node_timeout: 5m
    queues:
      - {name: speech, nodes: [n-2], workspaces: [speech]}

jobs:
  - {name: train, workspace: vision, gpus: 4, duration: 2h, time_limit: 2h}
  - {name: sweep, workspace: vision, queue: shared, gpus: 8, duration: 3h, checkpoint_every: 15m, stops_in: 20s}
  - {name: big, at: 10m, workspace: vision, gpus: 8, duration: 1h}
  - {name: quick, at: 20m, workspace: vision, gpus: 2, duration: 25m, time_limit: 30m}
  - {name: asr, at: 50m, workspace: speech, queue: speech, gpus: 8, duration: 1h}

events:
  - {at: 4h, node_down: n-2}
  - {at: 4h30m, node_up: n-2}
