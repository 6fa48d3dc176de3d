# Each has a section in docs/runbooks.md, and a case in tests/e2e/alerts.yaml.
- alert: EmbankOperatorDown
  expr: absent(embank_operator_leading == 1)
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: No Embank operator is at work.
- alert: EmbankTableNotReady
  expr: max by (namespace, embank_table) (embank_table_condition{type="Ready"}) == 0
  for: 30m
  labels: {severity: critical}
  annotations:
    summary: "Table {{ $labels.namespace }}/{{ $labels.embank_table }} isn't ready."
- alert: EmbankTableDegraded
  expr: max by (namespace, embank_table) (embank_table_condition{type="Degraded"}) == 1
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "Table {{ $labels.namespace }}/{{ $labels.embank_table }} needs attention."
- alert: EmbankShardDown
  # A node that is still opening or restoring its shard answers a scrape, but has no rows to report.
  expr: max by (namespace, embank_table, pod) (up{job="embank"}) unless on (namespace, pod) embank_rows
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: "Pod {{ $labels.namespace }}/{{ $labels.pod }} isn't serving its shard."
- alert: EmbankRequestsFailing
  expr: >-
    sum by (namespace, embank_table) (rate(embank_requests_total{route!~"healthz|readyz|metrics",status=~"429|5.."}[5m]))
    / sum by (namespace, embank_table) (rate(embank_requests_total{route!~"healthz|readyz|metrics"}[5m])) > 0.05
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "Over 5% of the requests to {{ $labels.namespace }}/{{ $labels.embank_table }} fail."
- alert: EmbankCheckpointsFailing
  expr: max by (namespace, embank_table) (embank_checkpoint_failing) == 1
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "Checkpoints of {{ $labels.namespace }}/{{ $labels.embank_table }} fail."
- alert: EmbankCheckpointOverdue
  expr: time() - max by (namespace, embank_table) (embank_checkpoint_due_timestamp_seconds) > 2 * 3600
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "A scheduled checkpoint of {{ $labels.namespace }}/{{ $labels.embank_table }} is two hours late."
- alert: EmbankVolumeFillingUp
  expr: min by (namespace, embank_table, pod) (embank_volume_free_bytes / embank_volume_bytes) < 0.15
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "The volume of pod {{ $labels.namespace }}/{{ $labels.pod }} is over 85% full."
- alert: EmbankWritesStalling
  expr: max by (namespace, embank_table, pod) (rate(embank_write_back_stall_seconds_total[5m])) > 0.5
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: "Writes to pod {{ $labels.namespace }}/{{ $labels.pod }} spend half of their time waiting for the disk."
- alert: EmbankCacheErrors
  expr: sum by (namespace, embank_table, pod, tier) (increase(embank_cache_errors_total[15m])) > 0
  labels: {severity: warning}
  annotations:
    summary: "The {{ $labels.tier }} cache of pod {{ $labels.namespace }}/{{ $labels.pod }} has errors."
