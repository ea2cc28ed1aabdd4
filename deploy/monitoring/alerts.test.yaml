# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a healthy server raises nothing, though a queue is idle while nobody waits
    interval: 1m
    input_series:
      - {series: 'up{job="allot"}', values: 1x90}
      - {series: allot_engine_up, values: 1x90}
      - {series: allot_executor_up, values: 1x90}
      - {series: allot_config_applied, values: 1x90}
      - {series: allot_failed_commits_total, values: 3x90}
      - {series: 'allot_nodes{state="down"}', values: 0x90}
      - {series: 'allot_nodes{state="quarantined"}', values: 0x90}
      - {series: 'allot_queue_gpus_quarantined{allocation="main", queue="lab"}', values: 0x90}
      - {series: 'allot_queue_longest_wait_seconds{allocation="main", queue="lab"}', values: 0x90}
      - {series: 'allot_queue_gpu_load_percent{allocation="main", queue="lab"}', values: 2x90}
      - {series: 'allot_queue_gpus_waiting{allocation="main", queue="lab"}', values: 0x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 80m, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="allot"}', values: 0x90}
      - {series: allot_executor_up, values: 0x90}
      - {series: allot_config_applied, values: 0x90}
      - {series: allot_failed_commits_total, values: 0+1x90}
      - {series: 'allot_nodes{state="down"}', values: 2x90}
      - {series: 'allot_queue_gpus_quarantined{allocation="main", queue="lab"}', values: 1x90}
      - {series: 'allot_queue_longest_wait_seconds{allocation="main", queue="prod"}', values: 90000x90}
      - {series: 'allot_queue_gpu_load_percent{allocation="main", queue="lab"}', values: 2x90}
      - {series: 'allot_queue_gpus_waiting{allocation="main", queue="prod"}', values: 8x90}
    promql_expr_test:
      - expr: count by (alertname, queue) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="AllotDown"}', value: 1}
          - {labels: '{alertname="AllotCannotCommit"}', value: 1}
          - {labels: '{alertname="AllotCannotSeeNodes"}', value: 1}
          - {labels: '{alertname="AllotClusterFileRefused"}', value: 1}
          - {labels: '{alertname="AllotNodesDown"}', value: 1}
          - {labels: '{alertname="AllotHardwareQuarantined"}', value: 1}
          - {labels: '{alertname="AllotLongWait", queue="prod"}', value: 1}
          - {labels: '{alertname="AllotHeldGpusIdle", queue="lab"}', value: 1}
