nodes:
  - {name: a1, count: 6, gpus: 8, gpu_model: h100, cpus: 64, memory: 512Gi, labels: {zone: north, rack: a1}}
  - {name: a2, count: 6, gpus: 8, gpu_model: h100, cpus: 64, memory: 512Gi, labels: {zone: north, rack: a2}}
  - {name: b1, count: 6, gpus: 8, gpu_model: h100, cpus: 64, memory: 512Gi, labels: {zone: south, rack: b1}}
  - {name: b2, count: 6, gpus: 8, gpu_model: h100, cpus: 64, memory: 512Gi, labels: {zone: south, rack: b2}}
links:
  - {from: zone=north, to: zone=south, rtt: 4ms, bandwidth: 40Gbit}
allocations:
  - name: main
    nodes: all
    price: {currency: EUR, gpu_hour: 2.4}
    workspaces: [language, vision, speech]
    queues:
      - {name: language, size: {gpus: 80}, workspaces: [language]}
      - {name: vision, size: {gpus: 64}, workspaces: [vision], borrow: true}
      - {name: speech, size: {gpus: 48}, workspaces: [speech]}
workspaces:
  - {name: language, default_queue: language, notebook_queue: language}
  - {name: vision, default_queue: vision, notebook_queue: vision}
  - {name: speech, default_queue: speech, notebook_queue: speech}
