//! The Kubernetes objects of a table. These builders do no IO.

mod manifest;
mod pod;
pub mod secrets;
mod services;
mod sizing;
mod stateful_set;

pub use manifest::config_map;
pub use pod::NodeImage;
pub use services::{headless_service, service};
pub use stateful_set::stateful_set;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};

/// Sums up what a node reads only when it starts. As a pod annotation, it makes a change roll the pods.
pub fn fingerprint(manifest: &ConfigMap, secrets: [&Secret; 2]) -> String {
    let manifest = manifest.data.as_ref().and_then(|files| files.get(manifest::FILE_NAME));
    let contents = serde_json::json!([manifest, secrets.map(|secret| &secret.data)]);
    blake3::hash(contents.to_string().as_bytes()).to_hex()[..16].into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::table::tests::table;

    #[test]
    fn pods_roll_only_for_what_a_node_reads() {
        let print = |spec, token: &str| {
            let (table, tls) = (table(spec), Secret::default());
            let auth = secrets::auth(&table, "ca", None, || token.into());
            fingerprint(&config_map(&table).unwrap(), [&tls, &auth])
        };
        let plain = print(json!({"dimension": 8}), "a");
        assert_eq!(plain, print(json!({"dimension": 8, "deletionPolicy": "Delete"}), "a"));
        assert_ne!(plain, print(json!({"dimension": 8, "checkpoints": {"keep": 3}}), "a"));
        assert_ne!(plain, print(json!({"dimension": 8}), "b"));
    }
}
