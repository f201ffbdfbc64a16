# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a busy node, and a run that ended long ago, raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="ckptfs"}', values: 1x90}
      - {series: 'up{job="another"}', values: 0x90}
      - {series: ckptfs_backlog_items, values: 1x90}
      - {series: ckptfs_uploaded_bytes_total, values: 0+1000x90}
      - {series: ckptfs_stalled_saves, values: 0x90}
      - {series: ckptfs_cache_free_bytes, values: 200x90}
      - {series: ckptfs_cache_reserve_bytes, values: 100x90}
      - {series: 'ckptfs_newest_archived_age_seconds{run="ended"}', values: 900000+60x90}
      - {series: 'ckptfs_newest_saved_age_seconds{run="ended"}', values: 900000+60x90}
      - {series: ckptfs_at_risk_age_seconds, values: 3600x90}
      - {series: ckptfs_unreplicated_age_seconds, values: 3600x90}
      - {series: ckptfs_replicas, values: 0x90}
      - {series: ckptfs_errors_total, values: 7x90}
      - {series: ckptfs_requests_total, values: 0+100x90}
      - {series: ckptfs_retries_total, values: 0+5x90}
      - {series: ckptfs_conflicts, values: 0x90}
      - {series: 'ckptfs_checkpoints{state="torn"}', values: 0x90}
      - {series: 'ckptfs_checkpoints{state="both"}', values: 3x90}
      - {series: ckptfs_passthrough, values: 1x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 90m, exp_samples: []}

  - name: an idle node is not stalled
    interval: 1m
    input_series:
      - {series: ckptfs_backlog_items, values: 0x90}
      - {series: ckptfs_uploaded_bytes_total, values: 1000x90}
      - {series: ckptfs_requests_total, values: 100x90}
      - {series: ckptfs_retries_total, values: 90x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 90m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="ckptfs"}', values: 0x90}
      - {series: ckptfs_backlog_items, values: 1x90}
      - {series: ckptfs_uploaded_bytes_total, values: 1000x90}
      - {series: ckptfs_stalled_saves, values: 1x90}
      - {series: ckptfs_cache_free_bytes, values: 50x90}
      - {series: ckptfs_cache_reserve_bytes, values: 100x90}
      - {series: 'ckptfs_newest_archived_age_seconds{run="live"}', values: 20000+60x90}
      - {series: 'ckptfs_newest_saved_age_seconds{run="live"}', values: 300x90}
      - {series: ckptfs_at_risk_age_seconds, values: 20000+60x90}
      - {series: ckptfs_unreplicated_age_seconds, values: 0+60x90}
      - {series: ckptfs_replicas, values: 1x90}
      - {series: ckptfs_errors_total, values: 0+1x90}
      - {series: ckptfs_disk_errors_total, values: 0+1x90}
      - {series: ckptfs_requests_total, values: 0+100x90}
      - {series: ckptfs_retries_total, values: 0+50x90}
      - {series: ckptfs_conflicts, values: 1x90}
      - {series: 'ckptfs_checkpoints{state="torn"}', values: 1x90}
      - {series: ckptfs_passthrough, values: 0x90}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="CkptfsDown"}', value: 1}
          - {labels: '{alertname="CkptfsUploadsStalled"}', value: 1}
          - {labels: '{alertname="CkptfsSaveStalled"}', value: 1}
          - {labels: '{alertname="CkptfsCacheLow"}', value: 1}
          - {labels: '{alertname="CkptfsDiskFailing"}', value: 1}
          - {labels: '{alertname="CkptfsArchiveBehind"}', value: 1}
          - {labels: '{alertname="CkptfsWorkAtRisk"}', value: 1}
          - {labels: '{alertname="CkptfsNotReplicated"}', value: 1}
          - {labels: '{alertname="CkptfsErrors"}', value: 1}
          - {labels: '{alertname="CkptfsManyRetries"}', value: 1}
          - {labels: '{alertname="CkptfsConflicts"}', value: 1}
          - {labels: '{alertname="CkptfsTornSave"}', value: 1}
          - {labels: '{alertname="CkptfsNoPassthrough"}', value: 1}
