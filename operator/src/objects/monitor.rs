//! Each table has a PodMonitor of its own, since it has its own token and authority.

use std::collections::BTreeMap;

use kube::CustomResource;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::pod::PORT_NAME;
use super::secrets::{CA_CERTIFICATE, READ_TOKEN};
use crate::table::Table;

#[derive(Clone, Debug, CustomResource, Serialize, Deserialize)]
#[kube(group = "monitoring.coreos.com", version = "v1", kind = "PodMonitor", namespaced, schema = "disabled")]
pub struct PodMonitorSpec(serde_json::Value);

pub fn pod_monitor(table: &Table, labels: &BTreeMap<String, String>) -> PodMonitor {
    let label = |name, value: &str| json!({"action": "replace", "targetLabel": name, "replacement": value});
    let endpoint = json!({
        "port": PORT_NAME,
        "scheme": "https",
        "authorization": {"credentials": {"name": table.tokens_secret_name(), "key": READ_TOKEN}},
        "tlsConfig": {
            "ca": {"secret": {"name": table.tls_secret_name(), "key": CA_CERTIFICATE}},
            "serverName": table.service_host(),
        },
        // The alert rules and the dashboard find a table's series by these.
        "relabelings": [label("job", "embank"), label("embank_table", &table.name())],
    });
    let mut metadata = table.child(table.name());
    metadata.labels = Some(labels.clone().into_iter().chain(table.labels()).collect());
    let spec = json!({"selector": table.label_selector(), "podMetricsEndpoints": [endpoint]});
    PodMonitor { metadata, spec: PodMonitorSpec(spec) }
}
