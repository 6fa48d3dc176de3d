use embank_api::Result;
use embank_api::checkpoint::LATEST;
use embank_api::manifest::{API_VERSION, KIND, to_yaml};
use embank_api::spec::RestoreFrom;
use k8s_openapi::api::core::v1::{ConfigMap, PodSpec};
use serde_json::json;

use super::short_hash;
use super::volumes::{MANIFEST_DIR, ssd_directory};
use crate::table::Table;

/// Left out of the manifest, so that editing them restarts no node without need.
const KUBERNETES_ONLY: [&str; 5] = ["access", "deletionPolicy", "finalCheckpoint", "pod", "storage"];
const PIN_OPTION: &str = "--pin-file=";
/// A record outside the volumes that they had data.
pub const CREATED_MARKER: &str = "created";
/// Beside the manifest, like the pin, so that it changes without a roll.
pub const SHARDS_KEY: &str = "shards";

pub fn source_hash(source: &RestoreFrom) -> String {
    short_hash(&json!([source.object_store.url, source.namespace, source.table, source.uid]).to_string())
}

/// One for each source, so that pods which still serve an earlier one keep their pin.
fn pin_file(source: &RestoreFrom) -> String {
    format!("checkpoint-{}", source_hash(source))
}

pub fn pin_argument(source: &RestoreFrom) -> String {
    format!("{PIN_OPTION}{MANIFEST_DIR}/{}", pin_file(source))
}

/// What the nodes serve. Each version has a file of its own, so that a pod which a roll hasn't
/// reached restarts with the one that it was made for.
pub struct Manifest {
    pub file_name: String,
    text: String,
}

pub fn manifest(table: &Table) -> Result<Manifest> {
    let mut spec = table.spec.clone();
    // Paths in the pod are ours to choose, and no other process shares the file.
    if let Some(ssd) = &mut spec.caches.ssd {
        (ssd.directory, ssd.read_only) = (ssd_directory(table).map(Into::into), false);
    }
    match &mut spec.follow {
        Some(source) => source.checkpoint = LATEST.into(),
        None => spec.shards = 1,
    }
    let mut spec = json!(spec);
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|name, _| !KUBERNETES_ONLY.contains(&name.as_str()));
    }
    let metadata = json!({"name": table.identity.name, "namespace": table.identity.namespace});
    let manifest = json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec});
    let text = to_yaml(&manifest)?;
    Ok(Manifest { file_name: format!("table-{}.yaml", short_hash(&text)), text })
}

/// Keeps those files of `existing` that one of `users` names.
pub fn config_map(
    table: &Table,
    manifest: Manifest,
    existing: Option<&ConfigMap>,
    users: &[&PodSpec],
) -> ConfigMap {
    let arguments =
        || users.iter().flat_map(|pod| &pod.containers).flat_map(|node| node.args.iter().flatten());
    let mut files = existing.and_then(|map| map.data.clone()).unwrap_or_default();
    let paths = || arguments().map(|argument| argument.trim_start_matches(PIN_OPTION));
    files.retain(|name, _| paths().any(|path| path == format!("{MANIFEST_DIR}/{name}")));
    files.insert(manifest.file_name, manifest.text);
    files.extend([match &table.spec.follow {
        Some(source) => (pin_file(source), source.checkpoint.clone()),
        None => (SHARDS_KEY.into(), table.spec.shards.to_string()),
    }]);
    files.extend(table.created.then(|| (CREATED_MARKER.into(), String::new())));
    ConfigMap { metadata: table.child(table.manifest_name()), data: Some(files), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::table;

    #[test]
    fn the_user_does_not_choose_the_ssd_directory() {
        let directory = |class: Option<&str>| {
            let ssd = json!({"size": "1Gi", "directory": "/etc/embank-tls", "storageClassName": class});
            let text = manifest(&table(json!({"dimension": 8, "caches": {"ssd": ssd}}))).unwrap().text;
            json!(embank_api::manifest::parse(&text).unwrap()[0].spec)["caches"]["ssd"]["directory"].take()
        };
        assert_eq!([directory(None), directory(Some("nvme"))], [json!(null), json!("/var/cache/embank")]);
    }

    #[test]
    fn a_node_reads_back_the_same_spec() {
        let store = json!({"url": "s3://bucket/a: #b\n---\n$(c)", "credentialsSecret": "no"});
        let table = table(json!({
            "dimension": 8,
            "initializer": {"seed": i64::MAX},
            "checkpoints": {"schedule": "*/30 * * * *", "objectStore": store},
            "restoreFrom": {"objectStore": store, "table": "1e3", "checkpoint": "null"},
        }));
        let read = embank_api::manifest::parse(&manifest(&table).unwrap().text).unwrap();
        assert_eq!(read[0].spec, table.spec);
        assert_eq!(read[0].identity.namespace, "ml");
    }
}
