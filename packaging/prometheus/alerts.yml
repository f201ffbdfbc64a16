# The hours below suit a run that archives about once an hour. Scale them to yours.
groups:
  - name: ckptfs
    rules:
      - alert: CkptfsDown
        expr: up{job="ckptfs"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ckptfs on {{ $labels.instance }} does not answer"
          description: "Saves may be failing. See `systemctl status 'ckptfs@*'` there."

      - alert: CkptfsUploadsStalled
        expr: ckptfs_backlog_items > 0 and increase(ckptfs_uploaded_bytes_total[5m]) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a backlog and uploads nothing"
          description: "`ckptfs status` gives the last error, and `ckptfs doctor` the remedy."

      - alert: CkptfsSaveStalled
        expr: ckptfs_stalled_saves > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "A save of many nodes on {{ $labels.instance }} cannot commit"
          description: "`ckptfs status` names the nodes that it waits for."

      - alert: CkptfsCacheLow
        expr: ckptfs_cache_free_bytes < ckptfs_cache_reserve_bytes
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The next save on {{ $labels.instance }} may not fit"
          description: "`ckptfs ls` says why each checkpoint is still on the disk."

      - alert: CkptfsDiskFailing
        expr: increase(ckptfs_disk_errors_total[1h]) > 0 or ckptfs_index_failing > 0
        labels: {severity: critical}
        annotations:
          summary: "The cache's disk on {{ $labels.instance }} has failed a write"
          description: "`ckptfs status` names the saves that it tore. Check the kernel's log, and move the job."

      # The age of the newest archived checkpoint alone would fire for every run that has ended.
      - alert: CkptfsArchiveBehind
        expr: ckptfs_newest_archived_age_seconds - ckptfs_newest_saved_age_seconds > 3 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The archive of {{ $labels.run }} is over three hours behind its saves"
          description: "Lower mirror-every, or raise max-bandwidth."

      - alert: CkptfsWorkAtRisk
        expr: ckptfs_at_risk_age_seconds > 3 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some work on {{ $labels.instance }} has gone unarchived for over three hours"
          description: "`ckptfs wait PATH --archived` archives the newest checkpoints."

      - alert: CkptfsNotReplicated
        expr: ckptfs_unreplicated_age_seconds > 15 * 60 and ckptfs_replicas > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A save on {{ $labels.instance }} has had no replica for over 15 minutes"
          description: "`ckptfs status` names the partner that it waits for, and why."

      - alert: CkptfsErrors
        expr: increase(ckptfs_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "ckptfs on {{ $labels.instance }} has had errors"
          description: "`ckptfs status` gives the last, and the log all of them."

      - alert: CkptfsManyRetries
        expr: rate(ckptfs_retries_total[10m]) > 0.2 * rate(ckptfs_requests_total[10m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} repeats over a fifth of its requests"
          description: "The archive is throttling, or the network is failing."

      - alert: CkptfsConflicts
        expr: ckptfs_conflicts > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and another node saved the same path"
          description: "The archive keeps both, and `ckptfs status` names them. Is a job missing `ckptfs join`?"

      - alert: CkptfsTornSave
        expr: ckptfs_checkpoints{state="torn"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} holds an incomplete save, which is not archived"
          description: "`ckptfs ls` says what it lacks."

      - alert: CkptfsNoPassthrough
        expr: ckptfs_passthrough == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Saves on {{ $labels.instance }} are slower than its disk"
          description: "`ckptfs status` says what kernel passthrough lacks."
