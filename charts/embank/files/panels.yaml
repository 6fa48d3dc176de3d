# templates/dashboard.yaml lays these out, three to a row. $shards stands for the chosen table's series.
- title: Hit rate
  unit: percentunit
  queries:
    "{{tier}}": >-
      sum by (tier) (rate(embank_cache_hits_total{$shards}[$__rate_interval])) /
      sum by (tier) (rate(embank_cache_hits_total{$shards}[$__rate_interval])
      + rate(embank_cache_misses_total{$shards}[$__rate_interval]))
- title: Request latency
  unit: s
  queries:
    "{{route}} p50": histogram_quantile(0.5, sum by (route, le) (rate(embank_request_seconds_bucket{$shards}[$__rate_interval])))
    "{{route}} p99": histogram_quantile(0.99, sum by (route, le) (rate(embank_request_seconds_bucket{$shards}[$__rate_interval])))
- title: Requests
  unit: reqps
  queries:
    "{{route}} {{status}}": sum by (route, status) (rate(embank_requests_total{$shards}[$__rate_interval]))
- title: Dirty rows
  unit: short
  queries:
    "{{tier}}": sum by (tier) (embank_cache_dirty_rows{$shards})
    queued: sum(embank_write_back_queued_rows{$shards})
- title: Age of the last complete checkpoint
  description: With a bucket, complete means uploaded.
  unit: s
  queries:
    age: time() - max(embank_last_checkpoint_timestamp_seconds{$shards} > 0)
- title: Upload rate
  unit: Bps
  queries:
    "{{pod}}": rate(embank_uploaded_bytes_total{$shards}[$__rate_interval])
- title: Cache fill
  unit: percentunit
  queries:
    "{{tier}}": sum by (tier) (embank_cache_rows{$shards}) / sum by (tier) (embank_cache_capacity_rows{$shards})
- title: Tier latency, p99
  unit: s
  queries:
    "{{tier}}": histogram_quantile(0.99, sum by (tier, le) (rate(embank_cache_latency_seconds_bucket{$shards}[$__rate_interval])))
    store: histogram_quantile(0.99, sum by (le) (rate(embank_store_latency_seconds_bucket{$shards}[$__rate_interval])))
- title: Time that writers wait for write-back
  unit: percentunit
  queries:
    "shard {{shard}}": rate(embank_write_back_stall_seconds_total{$shards}[$__rate_interval])
- title: Rows
  unit: short
  queries:
    "shard {{shard}}": embank_rows{$shards}
- title: Volume used
  unit: percentunit
  queries:
    "shard {{shard}}": 1 - embank_volume_free_bytes{$shards} / embank_volume_bytes{$shards}
- title: Journal
  unit: bytes
  queries:
    "shard {{shard}}": embank_journal_bytes{$shards}
