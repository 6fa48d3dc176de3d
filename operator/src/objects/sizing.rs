//! What a pod needs, given its caches.

use embank_api::spec::{Budget, ByteSize, TableSpec};

/// RocksDB, queues and requests in flight.
const MEMORY_BESIDE_CACHE: u64 = 1 << 30;
/// An allowance for a cached row's key, sequence number and index entry.
const ROW_OVERHEAD_BYTES: u64 = 48;
/// Half the usual rate of a clean stop, since a volume may be slow.
const STOP_BYTES_PER_SECOND: u64 = 100_000_000;
const STOP_BASE_SECONDS: u64 = 30;

pub fn memory_request(spec: &TableSpec) -> ByteSize {
    ByteSize((cache_bytes(spec, spec.caches.memory.budget()) + MEMORY_BESIDE_CACHE).next_multiple_of(1 << 20))
}

/// Long enough to write out caches in which every row is dirty.
pub fn grace_period_seconds(spec: &TableSpec) -> i64 {
    let gpu = spec.caches.gpu.as_ref().map_or(0, |gpu| cache_bytes(spec, gpu.budget()));
    let dirty_bytes = gpu + cache_bytes(spec, spec.caches.memory.budget());
    (STOP_BASE_SECONDS + dirty_bytes.div_ceil(STOP_BYTES_PER_SECOND)).cast_signed()
}

fn cache_bytes(spec: &TableSpec, budget: Budget) -> u64 {
    match budget {
        Budget::Bytes(bytes) => bytes,
        Budget::Rows(rows) => {
            let dimension = spec.dimension as usize;
            let numbers = dimension + spec.optimizer.kind.state_len(dimension);
            u64::from(rows) * ((numbers * size_of::<f32>()) as u64 + ROW_OVERHEAD_BYTES)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::table::tests::table;

    #[test]
    fn the_gpu_cache_counts_for_stopping_but_not_for_memory() {
        let caches = json!({"gpu": {"size": "8G"}, "memory": {"size": "16Gi"}});
        let spec = table(json!({"dimension": 8, "caches": caches})).spec;
        assert_eq!(memory_request(&spec).to_string(), "17Gi");
        assert_eq!(grace_period_seconds(&spec), 30 + 80 + 172);
    }

    #[test]
    fn a_cache_given_in_rows_counts_optimizer_state() {
        let request = |optimizer| {
            let caches = json!({"memory": {"rows": 1 << 20}});
            let spec = json!({"dimension": 64, "optimizer": {"type": optimizer}, "caches": caches});
            memory_request(&table(spec).spec).0
        };
        assert_eq!(request("adagrad") - request("sgd"), 256 << 20);
    }
}
