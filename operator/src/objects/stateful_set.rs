use k8s_openapi::api::apps::v1::{
    StatefulSet, StatefulSetPersistentVolumeClaimRetentionPolicy, StatefulSetSpec, StatefulSetUpdateStrategy,
};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::json;

use super::manifest::source_hash;
use super::{short_hash, volumes};
use crate::table::{PodSet, SHARDS_ANNOTATION, Table};

/// The stored template can't be compared, since the API server fills it in.
const TEMPLATE_ANNOTATION: &str = "embank.dev/template";
/// A replica waits for the other shards to hold its version, which those of another source never will.
const SOURCE_ANNOTATION: &str = "embank.dev/source";

pub fn has_same_template(one: &StatefulSet, other: &StatefulSet) -> bool {
    one.annotations().get(TEMPLATE_ANNOTATION) == other.annotations().get(TEMPLATE_ANNOTATION)
}

pub fn has_same_source(one: &StatefulSet, other: &StatefulSet) -> bool {
    one.annotations().get(SOURCE_ANNOTATION) == other.annotations().get(SOURCE_ANNOTATION)
}

pub fn stateful_set(table: &Table, set: &PodSet, template: PodTemplateSpec) -> StatefulSet {
    let annotations = [
        (SHARDS_ANNOTATION.into(), set.shards.to_string()),
        (TEMPLATE_ANNOTATION.into(), short_hash(&json!(template).to_string())),
    ];
    let source = table.spec.follow.as_ref().map(|source| (SOURCE_ANNOTATION.into(), source_hash(source)));
    let annotations = Some(annotations.into_iter().chain(source).collect());
    // Kubernetes' own roll would stop a pod while a lower one, perhaps its only other replica, is away.
    let by_the_operator = StatefulSetUpdateStrategy { type_: Some("OnDelete".into()), rolling_update: None };
    let spec = StatefulSetSpec {
        replicas: Some(set.pods.cast_signed()),
        service_name: Some(table.headless_service_name()),
        selector: table.set_label_selector(set),
        update_strategy: table.follows.then_some(by_the_operator),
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
    let metadata = ObjectMeta { annotations, ..table.child(set.name.clone()) };
    StatefulSet { metadata, spec: Some(spec), ..Default::default() }
}
