# The first setting of the DACS paper: three equal nodes and ten pods. The links and the pods' work are ours.
nodes:
  - {name: n, count: 3, cpus: 2, memory: 4GB, contention: 0.5}
links:
  - {from: n-1, to: n-2, rtt: 2ms, bandwidth: 100Mbit}
  - {from: n-1, to: n-3, rtt: 10ms, bandwidth: 50Mbit}
  - {from: n-2, to: n-3, rtt: 20ms, bandwidth: 20Mbit}
registry: n-1
allocations:
  - {name: main, queues: [], placement: {policy: dacs, alpha: 0.75}}
jobs:
  - {name: p1, at: 0s, duration: 60s, expected_duration: 60s, inputs: [{at: n-1, size: 100MB}], <<: &pod {cpus: 0.5, memory: 512MB, image: app, image_size: 20MB}}
  - {name: p2, at: 1s, duration: 90s, expected_duration: 90s, inputs: [{at: n-1, size: 20MB}], <<: *pod}
  - {name: p3, at: 2s, duration: 30s, expected_duration: 30s, inputs: [{at: n-2, size: 200MB}], <<: *pod}
  - {name: p4, at: 3s, duration: 60s, expected_duration: 60s, inputs: [{at: n-1, size: 50MB}], <<: *pod}
  - {name: p5, at: 4s, duration: 120s, expected_duration: 120s, inputs: [{at: n-3, size: 50MB}], <<: *pod}
  - {name: p6, at: 5s, duration: 90s, expected_duration: 90s, inputs: [{at: n-1, size: 20MB}], <<: *pod}
  - {name: p7, at: 6s, duration: 30s, expected_duration: 30s, inputs: [{at: n-2, size: 100MB}], <<: *pod}
  - {name: p8, at: 7s, duration: 60s, expected_duration: 60s, inputs: [{at: n-1, size: 200MB}], <<: *pod}
  - {name: p9, at: 8s, duration: 120s, expected_duration: 120s, inputs: [{at: n-2, size: 20MB}], <<: *pod}
  - {name: p10, at: 9s, duration: 45s, expected_duration: 45s, inputs: [{at: n-3, size: 100MB}], <<: *pod}
