nodes:
  - {name: gpu, count: 4, gpus: 8, gpu_model: a100, cpus: 64, memory: 512Gi}
allocations:
  - name: main
    nodes: all
    workspaces: [vision, speech]
    queues:
      - {name: vision, nodes: [gpu-1, gpu-2], workspaces: [vision]}
      - {name: speech, nodes: [gpu-3, gpu-4], workspaces: [speech]}
