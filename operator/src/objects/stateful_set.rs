use embank_api::Result;
use embank_api::spec::DeletionPolicy;
use k8s_openapi::api::apps::v1::{
    StatefulSet, StatefulSetPersistentVolumeClaimRetentionPolicy, StatefulSetSpec,
};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};

use super::{NodeImage, pod};
use crate::table::Table;

pub fn stateful_set(table: &Table, image: &NodeImage, fingerprint: String) -> Result<StatefulSet> {
    let when_deleted = match table.spec.deletion_policy {
        DeletionPolicy::Retain => "Retain",
        DeletionPolicy::Delete => "Delete",
    };
    let spec = StatefulSetSpec {
        replicas: Some(table.spec.shards.cast_signed()),
        service_name: Some(table.headless_service_name()),
        selector: LabelSelector { match_labels: Some(table.selector()), ..Default::default() },
        // Shards are peers, and one may need another to start.
        pod_management_policy: Some("Parallel".into()),
        // Time for the Service's routes to follow a pod, before the table is Ready or a roll goes on.
        min_ready_seconds: Some(3),
        template: pod::template(table, image, fingerprint)?,
        volume_claim_templates: Some(vec![claim(table)]),
        persistent_volume_claim_retention_policy: Some(StatefulSetPersistentVolumeClaimRetentionPolicy {
            when_deleted: Some(when_deleted.into()),
            when_scaled: Some("Retain".into()),
        }),
        ..Default::default()
    };
    Ok(StatefulSet { metadata: table.child(table.name()), spec: Some(spec), ..Default::default() })
}

fn claim(table: &Table) -> PersistentVolumeClaim {
    let storage = &table.spec.storage;
    let requests = [("storage".into(), Quantity(storage.size.to_string()))].into();
    PersistentVolumeClaim {
        metadata: ObjectMeta { name: Some(table.data_volume_name()), ..Default::default() },
        spec: Some(PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            storage_class_name: storage.storage_class_name.clone(),
            resources: Some(VolumeResourceRequirements { requests: Some(requests), limits: None }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::table::tests::table;

    #[test]
    fn volumes_follow_the_spec_and_are_kept_by_default() {
        let build =
            |spec| json!(stateful_set(&table(spec), &pod::tests::image(), String::new()).unwrap().spec);
        let plain = build(json!({"dimension": 8}));
        assert_eq!(plain["persistentVolumeClaimRetentionPolicy"]["whenDeleted"], "Retain");

        let storage = json!({"size": "500Gi", "storageClassName": "fast"});
        let set = build(json!({"dimension": 8, "storage": storage, "deletionPolicy": "Delete"}));
        assert_eq!(set["persistentVolumeClaimRetentionPolicy"]["whenDeleted"], "Delete");
        let claim = &set["volumeClaimTemplates"][0]["spec"];
        assert_eq!(claim["resources"]["requests"]["storage"], "500Gi");
        assert_eq!(claim["storageClassName"], "fast");
    }
}
