use embank_api::Result;
use embank_api::manifest::{API_VERSION, KIND, to_yaml};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::volumes::ssd_directory;
use crate::table::Table;

pub const FILE_NAME: &str = "table.yaml";

/// Left out of the manifest, so that editing them restarts no node without need.
const KUBERNETES_ONLY: [&str; 5] = ["access", "deletionPolicy", "finalCheckpoint", "pod", "storage"];
/// A record outside the volumes that they had data.
pub const CREATED_MARKER: &str = "created";

/// Holds the manifest that the nodes serve.
pub fn config_map(table: &Table) -> Result<ConfigMap> {
    let mut spec = table.spec.clone();
    // Paths in the pod are ours to choose, and no other process shares the file.
    if let Some(ssd) = &mut spec.caches.ssd {
        (ssd.directory, ssd.read_only) = (ssd_directory(table).map(Into::into), false);
    }
    let mut spec = json!(spec);
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|name, _| !KUBERNETES_ONLY.contains(&name.as_str()));
    }
    let metadata = json!({"name": table.identity.name, "namespace": table.identity.namespace});
    let manifest = json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec});
    let marker = table.created.then(|| (CREATED_MARKER.into(), String::new()));
    Ok(ConfigMap {
        metadata: table.child(table.manifest_name()),
        data: Some([(FILE_NAME.into(), to_yaml(&manifest)?)].into_iter().chain(marker).collect()),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::table;

    #[test]
    fn the_user_does_not_choose_the_ssd_directory() {
        let directory = |class: Option<&str>| {
            let ssd = json!({"size": "1Gi", "directory": "/etc/embank-tls", "storageClassName": class});
            let map = config_map(&table(json!({"dimension": 8, "caches": {"ssd": ssd}}))).unwrap();
            json!(embank_api::manifest::parse(&map.data.unwrap()[FILE_NAME]).unwrap()[0].spec)["caches"]["ssd"]["directory"].take()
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
        let read =
            embank_api::manifest::parse(&config_map(&table).unwrap().data.unwrap()[FILE_NAME]).unwrap();
        assert_eq!(read[0].spec, table.spec);
        assert_eq!(read[0].identity.namespace, "ml");
    }
}
