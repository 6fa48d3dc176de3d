use embank_api::{DEFAULT_PORT, Result};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::typed;
use crate::settings::Settings;
use crate::table::Table;

/// One pod at a time, and none while another is away. So a shard that has replicas keeps one, and
/// elsewhere clients wait for only one shard.
pub fn disruption_budget(table: &Table) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        selector: Some(table.label_selector()),
        max_unavailable: Some(IntOrString::Int(1)),
        // A broken table mustn't block a drain.
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        ..Default::default()
    };
    PodDisruptionBudget { metadata: table.child(table.name()), spec: Some(spec), ..Default::default() }
}

/// Limits only what comes in, since a bucket's addresses can't be known.
pub fn network_policy(table: &Table, settings: &Settings) -> Result<Option<NetworkPolicy>> {
    let pods = |selector| NetworkPolicyPeer { pod_selector: Some(selector), ..Default::default() };
    let clients =
        typed(&table.spec.access.from, "access.from")?.unwrap_or_else(|| vec![pods(Default::default())]);
    let rule = NetworkPolicyIngressRule {
        from: Some([vec![pods(table.label_selector())], settings.admit.clone(), clients].concat()),
        ports: Some(vec![NetworkPolicyPort {
            port: Some(IntOrString::Int(DEFAULT_PORT.into())),
            ..Default::default()
        }]),
    };
    let spec = NetworkPolicySpec {
        pod_selector: table.label_selector().into(),
        policy_types: Some(vec!["Ingress".into()]),
        ingress: Some(vec![rule]),
        egress: None,
    };
    Ok(table
        .spec
        .access
        .network_policy
        .then(|| NetworkPolicy { metadata: table.child(table.name()), spec: Some(spec) }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::settings;
    use crate::table::tests::table;

    #[test]
    fn the_shards_and_the_operator_are_always_admitted() {
        let admitted = |access| {
            let policy =
                network_policy(&table(json!({"dimension": 8, "access": access})), &settings::example());
            json!(policy.unwrap())["spec"]["ingress"][0]["from"].clone()
        };
        let shards = json!({"podSelector": table(json!({"dimension": 8})).label_selector()});
        let operator = &settings::example().admit[0];
        assert_eq!(admitted(json!({})), json!([shards, operator, {"podSelector": {}}]));
        assert_eq!(admitted(json!({"from": []})), json!([shards, operator]));
        assert_eq!(admitted(json!({"networkPolicy": false})), json!(null));
    }
}
