# For `promtool test rules`. Table `bad` has every fault from the start, and table `good` has none.
rule_files: [rules.json]
tests:
  - interval: 1m
    input_series:
      - {series: 'embank_operator_leading', values: 0x180}
      - {series: 'embank_table_condition{embank_table="bad",type="Ready"}', values: 0x180}
      - {series: 'embank_table_condition{embank_table="bad",type="Degraded"}', values: 1x180}
      - {series: 'embank_table_condition{embank_table="good",type="Ready"}', values: 1x180}
      - {series: 'embank_table_condition{embank_table="good",type="Degraded"}', values: 0x180}
      - {series: 'up{job="embank",embank_table="bad",pod="bad-0"}', values: 0x180}
      - {series: 'up{job="embank",embank_table="good",pod="good-0"}', values: 1x180}
      - {series: 'embank_rows{embank_table="good",pod="good-0"}', values: 0x180}
      - {series: 'embank_requests_total{embank_table="bad",status="503"}', values: 0+10x180}
      - {series: 'embank_requests_total{embank_table="bad",status="200"}', values: 0+90x180}
      - {series: 'embank_requests_total{embank_table="good",status="503"}', values: 0+1x180}
      - {series: 'embank_requests_total{embank_table="good",status="404"}', values: 0+99x180}
      - {series: 'embank_checkpoint_failing{embank_table="bad"}', values: 1x180}
      - {series: 'embank_checkpoint_failing{embank_table="good"}', values: 0x180}
      - {series: 'embank_checkpoint_due_timestamp_seconds{embank_table="bad"}', values: 0x180}
      - {series: 'embank_checkpoint_due_timestamp_seconds{embank_table="good"}', values: 0+60x180}
      - {series: 'embank_volume_bytes{embank_table="bad"}', values: 100x180}
      - {series: 'embank_volume_free_bytes{embank_table="bad"}', values: 10x180}
      - {series: 'embank_volume_bytes{embank_table="good"}', values: 100x180}
      - {series: 'embank_volume_free_bytes{embank_table="good"}', values: 20x180}
      - {series: 'embank_write_back_stall_seconds_total{embank_table="bad"}', values: 0+40x180}
      - {series: 'embank_write_back_stall_seconds_total{embank_table="good"}', values: 0+20x180}
      - {series: 'embank_cache_errors_total{embank_table="bad"}', values: 0+1x180}
      - {series: 'embank_cache_errors_total{embank_table="good"}', values: 3x180}
    promql_expr_test:
      - eval_time: 3h
        expr: count by (alertname, embank_table) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="EmbankOperatorDown"}', value: 1}
          - {labels: '{alertname="EmbankTableNotReady",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankTableDegraded",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankShardDown",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankRequestsFailing",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankCheckpointsFailing",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankCheckpointOverdue",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankVolumeFillingUp",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankWritesStalling",embank_table="bad"}', value: 1}
          - {labels: '{alertname="EmbankCacheErrors",embank_table="bad"}', value: 1}
