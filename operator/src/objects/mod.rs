//! The Kubernetes objects of a table. These builders do no IO.

mod manifest;
mod monitor;
mod pod;
mod policies;
mod resources;
pub mod secrets;
mod services;
mod stateful_set;
mod volumes;

pub use manifest::{config_map, manifest};
pub use monitor::{PodMonitor, pod_monitor};
pub use pod::pod_template;
pub use policies::{disruption_budget, network_policy};
pub use resources::GPU;
pub use services::{headless_service, service};
pub use stateful_set::{has_same_source, has_same_template, stateful_set};

use embank_api::{Code, Context, Result};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Makes a change in the credentials that a node reads only when it starts roll the pods. They hold
/// a random token, so their hash gives nothing away.
pub fn set_fingerprint(template: &mut PodTemplateSpec, credentials: &Value) {
    let annotations = template.metadata.get_or_insert_default().annotations.get_or_insert_default();
    annotations.insert("embank.dev/fingerprint".into(), short_hash(&credentials.to_string()));
}

fn short_hash(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..16].into()
}

/// Reads a field of the spec that holds one of Kubernetes' types.
fn typed<T: DeserializeOwned>(value: &Option<Value>, field: &str) -> Result<Option<T>> {
    let parsed = value.as_ref().map(T::deserialize).transpose();
    parsed.or_code(Code::InvalidConfig, format_args!("spec.{field}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::settings;
    use crate::table::tests::table;

    #[test]
    fn pods_roll_only_for_what_a_node_reads() {
        let pod = |spec, credentials| {
            let table = table(spec);
            let mut template =
                pod_template(&table, &table.pod_set(table.name()), &settings::example()).unwrap();
            set_fingerprint(&mut template, &json!(credentials));
            template
        };
        let plain = pod(json!({"dimension": 8}), "a");
        let elsewhere = json!({
            "dimension": 8,
            "shards": 3,
            "deletionPolicy": "Delete",
            "finalCheckpoint": {"deadlineSeconds": 1},
            "storage": {"size": "1Ti"},
            "access": {"networkPolicy": false},
        });
        assert_eq!(plain, pod(elsewhere, "a"));
        assert_ne!(plain, pod(json!({"dimension": 8, "checkpoints": {"keep": 3}}), "a"));
        assert_ne!(plain, pod(json!({"dimension": 8}), "b"));

        let pinned = |checkpoint| {
            let source = json!({"table": "t", "objectStore": {"url": "s3://b"}, "checkpoint": checkpoint});
            pod(json!({"dimension": 8, "follow": source}), "a")
        };
        assert_eq!(pinned("latest"), pinned("step=7"));
    }
}
