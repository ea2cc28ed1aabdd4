# For Prometheus's `rule_files`, or the `spec` of a PrometheusRule. AllotDown takes the scrape job to be named allot.
groups:
  - name: allot
    rules:
      - alert: AllotDown
        expr: max(up{job="allot"}) == 0 or absent(up{job="allot"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No allot server answers, or none can reach PostgreSQL. Running jobs go on, and no others start.
      - alert: AllotCannotCommit
        expr: max(increase(allot_failed_commits_total[5m])) > 0 or max(allot_engine_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database fails. Look at the server's log and at the disk.
      - alert: AllotCannotSeeNodes
        expr: max(allot_executor_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Kubernetes cannot be reached, so nothing is placed. `allot server status` gives the cause.
      - alert: AllotClusterFileRefused
        expr: max(allot_config_applied) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cluster file cannot be applied. `allot server status` gives the cause.
      - alert: AllotNodesDown
        expr: max(allot_nodes{state="down"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that are down: {{ $value }}. See `allot node list`."
      - alert: AllotHardwareQuarantined
        expr: sum(max by (allocation, queue) (allot_queue_gpus_quarantined)) > 0 or max(allot_nodes{state="quarantined"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A GPU or a node is quarantined. `allot node list` says which, and `allot node show` why.
      - alert: AllotLongWait
        expr: max by (allocation, queue) (allot_queue_longest_wait_seconds) > 86400
        labels: {severity: warning}
        annotations:
          summary: A job has waited over a day in {{ $labels.allocation }}/{{ $labels.queue }}. `allot why` says why.
      - alert: AllotHeldGpusIdle
        expr: >-
          max by (allocation, queue) (allot_queue_gpu_load_percent) < 10
          and on (allocation) sum by (allocation) (allot_queue_gpus_waiting) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs in {{ $labels.allocation }}/{{ $labels.queue }} hold GPUs that they hardly use, while others wait.
