use k8s_openapi::api::apps::v1::{
    StatefulSet, StatefulSetPersistentVolumeClaimRetentionPolicy, StatefulSetSpec,
};
use k8s_openapi::api::core::v1::PodTemplateSpec;

use super::volumes;
use crate::table::Table;

pub fn stateful_set(table: &Table, template: PodTemplateSpec) -> StatefulSet {
    let spec = StatefulSetSpec {
        replicas: Some(table.spec.shards.cast_signed()),
        service_name: Some(table.headless_service_name()),
        selector: table.label_selector(),
        // Shards are peers, and one may need another to start.
        pod_management_policy: Some("Parallel".into()),
        // Time for the Service's routes to follow a pod, before the table is Ready or a roll goes on.
        min_ready_seconds: Some(3),
        template,
        volume_claim_templates: Some(vec![volumes::data_claim(table)]),
        persistent_volume_claim_retention_policy: Some(StatefulSetPersistentVolumeClaimRetentionPolicy {
            when_deleted: Some("Retain".into()),
            when_scaled: Some("Retain".into()),
        }),
        ..Default::default()
    };
    StatefulSet { metadata: table.child(table.name()), spec: Some(spec), ..Default::default() }
}
