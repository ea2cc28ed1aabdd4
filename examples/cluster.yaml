# Two teams on one pretend 8-GPU machine. Leave `nodes` out to use the real machine.
#   allot server start --config examples/cluster.yaml
nodes:
  - {name: box, gpus: 8, gpu_model: a100, cpus: 64, memory: 512Gi}

instance_types:
  a100.1gpu: {gpus: 1, cpus: 8, memory: 60Gi}

allocations:
  - name: main
    nodes: all
    workspaces: [vision, speech]
    queues:
      # The other 2 GPUs stay in `default`, for both teams.
      - {name: vision, size: {gpus: 4}, workspaces: [vision]}
      - {name: speech, size: {gpus: 2}, workspaces: [speech]}

workspaces:
  - {name: vision, default_queue: vision}
  - {name: speech, default_queue: speech}
