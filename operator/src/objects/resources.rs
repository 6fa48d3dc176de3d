//! What a pod needs, given its caches.

use embank_api::plan::{PROCESS_BYTES, Plan, REQUEST_BYTES};
use embank_api::spec::{ByteSize, TableSpec};
use embank_api::{Result, ensure};
use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::typed;

pub const GPU: &str = "nvidia.com/gpu";
/// Half the usual rate of a clean stop, since a volume may be slow.
const STOP_BYTES_PER_SECOND: u64 = 100_000_000;
const STOP_BASE_SECONDS: u64 = 30;

pub fn whole_mebibytes(bytes: u64) -> Quantity {
    Quantity(ByteSize(bytes.next_multiple_of(1 << 20)).to_string())
}

/// Fills in the memory and the GPU, unless `spec.pod.resources` names them.
pub fn requirements(spec: &TableSpec) -> Result<ResourceRequirements> {
    let mut resources: ResourceRequirements =
        typed(&spec.pod.resources, "pod.resources")?.unwrap_or_default();
    let (requests, limits) =
        (resources.requests.get_or_insert_default(), resources.limits.get_or_insert_default());
    let least = Plan::of(spec)?.ram_bytes() + PROCESS_BYTES;
    match limits.get("memory") {
        // A limit alone is also the request, and ours might lie above it.
        Some(Quantity(limit)) => ensure!(
            limit.parse::<ByteSize>().ok().is_none_or(|limit| limit.0 >= least),
            InvalidConfig,
            "spec.pod.resources limits memory to {limit}, but a shard with these caches needs {}",
            whole_mebibytes(least).0
        ),
        None => drop(requests.entry("memory".into()).or_insert(whole_mebibytes(least + REQUEST_BYTES))),
    }
    if spec.caches.gpu.is_some() {
        let count = limits.entry(GPU.into()).or_insert(Quantity("1".into()));
        requests.entry(GPU.into()).or_insert(count.clone());
    }
    Ok(resources)
}

/// Long enough to write out caches in which every row is dirty.
pub fn grace_period_seconds(spec: &TableSpec) -> Result<i64> {
    let needed = STOP_BASE_SECONDS + Plan::of(spec)?.stop_bytes().div_ceil(STOP_BYTES_PER_SECOND);
    Ok(spec.pod.termination_grace_period_seconds.map_or(needed.cast_signed(), i64::from))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::table::tests::table;

    /// The memory request in MiB, and the seconds to stop.
    fn needs(caches: Value) -> (u64, i64) {
        let spec = table(json!({"dimension": 64, "caches": caches})).spec;
        let request: ByteSize = requirements(&spec).unwrap().requests.unwrap()["memory"].0.parse().unwrap();
        (request.0 >> 20, grace_period_seconds(&spec).unwrap())
    }

    #[test]
    fn the_gpu_cache_counts_for_stopping_but_hardly_for_memory() {
        let small = needs(json!({}));
        let large = needs(json!({"memory": {"size": "17Gi"}}));
        let with_gpu = needs(json!({"gpu": {"size": "16Gi"}}));
        assert!((16_000..18_000).contains(&(large.0 - small.0)) && with_gpu.0 - small.0 < 2048);
        assert!(large.1 - small.1 > 120 && with_gpu.1 - small.1 > 120);
    }

    #[test]
    fn the_users_resources_win_unless_a_shard_could_not_start() {
        let with = |resources| {
            let spec = json!({"dimension": 8, "caches": {"gpu": {}}, "pod": {"resources": resources}});
            requirements(&table(spec).spec).map(|resources| json!(resources.requests))
        };
        assert_eq!(
            with(json!({"requests": {"memory": "9Gi", "cpu": 4}})),
            Ok(json!({"memory": "9Gi", "cpu": "4", GPU: "1"}))
        );
        assert_eq!(with(json!({"limits": {"memory": "9Gi"}})), Ok(json!({GPU: "1"})));
        assert!(
            with(json!({"limits": {"memory": "1Gi"}})).unwrap_err().message.contains("limits memory to 1Gi")
        );
    }
}
