//! The operator's command line, which the chart fills in.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use serde::de::DeserializeOwned;

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// The image that the tables' pods run.
    #[arg(long)]
    pub image: String,
    /// When the kubelet pulls that image.
    #[arg(long, default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    pub image_pull_policy: String,
    /// Watch only this namespace.
    #[arg(long)]
    pub namespace: Option<String>,
    /// The Lease, in the operator's own namespace, whose holder does the work.
    #[arg(long, default_value = "embank-operator")]
    pub lease: String,
    /// This replica's name in the Lease and in events.
    #[arg(long, env = "POD_NAME")]
    pub identity: String,
    /// Where probes and Prometheus reach the operator.
    #[arg(long, default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,
    /// A peer that every table's NetworkPolicy admits. The operator itself must be one.
    #[arg(long, value_name = "JSON", value_parser = from_json::<NetworkPolicyPeer>)]
    pub admit: Vec<NetworkPolicyPeer>,
    /// Give each table a PodMonitor with these labels, and serve the operator's own metrics.
    #[arg(long, value_name = "JSON", value_parser = from_json::<BTreeMap<String, String>>)]
    pub pod_monitor_labels: Option<BTreeMap<String, String>>,
}

fn from_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

#[cfg(test)]
pub fn example() -> Settings {
    Settings {
        image: "embank:test".into(),
        image_pull_policy: "Never".into(),
        namespace: None,
        lease: "lease".into(),
        identity: "operator-0".into(),
        listen: ([127, 0, 0, 1], 0).into(),
        admit: vec![from_json(r#"{"podSelector": {"matchLabels": {"app": "operator"}}}"#).unwrap()],
        pod_monitor_labels: None,
    }
}
