//! A table whose spec is valid, and the names of everything that belongs to it.

use std::collections::BTreeMap;
use std::fmt::Display;

use embank_api::manifest::TableIdentity;
use embank_api::spec::TableSpec;
use embank_api::{Code, Context, DEFAULT_PORT, Result};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference};
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use crate::crd::EmbeddingTable;

pub const TABLE_LABEL: &str = "embank.dev/table";
pub const UID_LABEL: &str = "embank.dev/uid";
/// On a serving table's pods, the name of their StatefulSet.
pub const SET_LABEL: &str = "embank.dev/set";
/// On a StatefulSet, how many shards its pods make up.
pub const SHARDS_ANNOTATION: &str = "embank.dev/shards";

/// The pods of one StatefulSet. Pod `i` runs shard `i`. Those past the last shard are further replicas in a
/// serving table, and otherwise spares for a move.
#[derive(Clone, Debug, PartialEq)]
pub struct PodSet {
    pub name: String,
    pub shards: u32,
    pub pods: u32,
}

impl PodSet {
    pub fn of(set: &StatefulSet) -> Self {
        let pods = set.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(0).cast_unsigned();
        let shards = set.annotations().get(SHARDS_ANNOTATION).and_then(|count| count.parse().ok());
        Self { name: set.name_any(), shards: shards.unwrap_or(pods).max(1), pods }
    }

    pub fn pod_name(&self, index: impl Display) -> String {
        format!("{}-{index}", self.name)
    }

    pub fn pod_names(&self) -> impl Iterator<Item = String> {
        (0..self.pods).map(|index| self.pod_name(index))
    }
}

pub struct Table {
    pub identity: TableIdentity,
    pub spec: TableSpec,
    /// Whether every shard has had data.
    pub created: bool,
    /// Whether it is a serving table. An outline knows that too.
    pub follows: bool,
    owner: OwnerReference,
}

impl Table {
    pub fn check(resource: &EmbeddingTable) -> Result<Self> {
        Self::with_spec(resource, &resource.spec.0)
    }

    /// Enough to find the table's objects and delete it, even when the rest of its spec is invalid.
    pub fn outline(resource: &EmbeddingTable) -> Result<Self> {
        let mut spec = resource.spec.0.as_object().cloned().unwrap_or_default();
        spec.retain(|field, _| {
            ["dimension", "shards", "access", "deletionPolicy", "finalCheckpoint"].contains(&field.as_str())
        });
        Self::with_spec(resource, &spec.into())
    }

    fn with_spec(resource: &EmbeddingTable, spec: &serde_json::Value) -> Result<Self> {
        let spec = TableSpec::deserialize(spec).or_code(Code::InvalidConfig, "spec")?;
        spec.validate()?;
        let mut owner = resource.controller_owner_ref(&()).unwrap_or_default();
        // Makes `kubectl delete --cascade=foreground` wait until the pods have stopped.
        owner.block_owner_deletion = Some(true);
        let namespace = resource.namespace().unwrap_or_default();
        let identity = TableIdentity { namespace, name: owner.name.clone(), uid: owner.uid.clone() };
        identity.validate()?;
        let created = resource.status.as_ref().is_some_and(|status| status.created);
        Ok(Self { identity, spec, created, follows: resource.follows(), owner })
    }

    pub fn name(&self) -> String {
        self.identity.name.clone()
    }

    pub fn headless_service_name(&self) -> String {
        format!("{}-shards", self.identity.name)
    }

    pub fn manifest_name(&self) -> String {
        format!("{}-manifest", self.identity.name)
    }

    pub fn auth_secret_name(&self) -> String {
        format!("{}-auth", self.identity.name)
    }

    pub fn tls_secret_name(&self) -> String {
        self.spec.access.tls_secret.clone().unwrap_or_else(|| format!("{}-tls", self.identity.name))
    }

    pub fn tokens_secret_name(&self) -> String {
        self.spec.access.tokens_secret.clone().unwrap_or_else(|| self.auth_secret_name())
    }

    pub fn peers_secret_name(&self) -> String {
        format!("{}-peers", self.identity.name)
    }

    /// Claims outlive their StatefulSet and are found by name. With the uid in it, a later table of
    /// the same name neither inherits them nor deletes them under its own policy.
    pub fn data_volume_name(&self) -> String {
        format!("data-{}", self.identity.uid.split('-').next().unwrap_or_default())
    }

    /// Only a serving table uses the second.
    pub fn set_names(&self) -> Vec<String> {
        [self.name()].into_iter().chain(self.follows.then(|| format!("{}-b", self.identity.name))).collect()
    }

    /// The pods that the spec asks for.
    pub fn pod_set(&self, name: String) -> PodSet {
        PodSet { name, shards: self.spec.shards, pods: self.spec.shards * self.spec.replicas }
    }

    /// Of a table that takes writes, the pod that runs its checkpoints and moves.
    pub fn first_pod_name(&self) -> String {
        self.pod_set(self.name()).pod_name(0)
    }

    pub fn data_claim_name(&self, pod: &str) -> String {
        format!("{}-{pod}", self.data_volume_name())
    }

    pub fn service_host(&self) -> String {
        format!("{}.{}.svc", self.identity.name, self.identity.namespace)
    }

    pub fn pod_host(&self, pod: &str) -> String {
        format!("{pod}.{}.{}.svc", self.headless_service_name(), self.identity.namespace)
    }

    pub fn pod_url(&self, pod: &str) -> String {
        format!("https://{}:{DEFAULT_PORT}", self.pod_host(pod))
    }

    /// Every name by which a client may reach a shard. The last two serve a port-forward.
    pub fn hosts(&self) -> Vec<String> {
        let TableIdentity { name, namespace, .. } = &self.identity;
        let mut hosts = vec![name.clone()];
        for service in [name.clone(), format!("*.{}", self.headless_service_name())] {
            hosts.extend(["", ".svc", ".svc.cluster.local"].map(|end| format!("{service}.{namespace}{end}")));
        }
        hosts.extend(["localhost".into(), "127.0.0.1".into()]);
        hosts
    }

    pub fn selector(&self) -> BTreeMap<String, String> {
        [(TABLE_LABEL.into(), self.name()), (UID_LABEL.into(), self.identity.uid.clone())].into()
    }

    pub fn set_selector(&self, set: &PodSet) -> BTreeMap<String, String> {
        self.selector()
            .into_iter()
            .chain(self.follows.then(|| (SET_LABEL.into(), set.name.clone())))
            .collect()
    }

    pub fn set_label_selector(&self, set: &PodSet) -> LabelSelector {
        LabelSelector { match_labels: Some(self.set_selector(set)), ..Default::default() }
    }

    pub fn label_selector(&self) -> LabelSelector {
        LabelSelector { match_labels: Some(self.selector()), ..Default::default() }
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.selector();
        labels.extend([
            ("app.kubernetes.io/name".into(), "embank".into()),
            ("app.kubernetes.io/instance".into(), self.name()),
            ("app.kubernetes.io/managed-by".into(), "embank-operator".into()),
        ]);
        labels
    }

    /// The metadata of an object that is deleted along with the table.
    pub fn child(&self, name: String) -> ObjectMeta {
        ObjectMeta {
            name: Some(name),
            namespace: Some(self.identity.namespace.clone()),
            labels: Some(self.labels()),
            owner_references: Some(vec![self.owner.clone()]),
            ..Default::default()
        }
    }

    pub fn owns(&self, object: &impl ResourceExt) -> bool {
        object.owner_references().iter().any(|owner| owner.uid == self.identity.uid)
    }
}

#[cfg(test)]
pub mod tests {
    use k8s_openapi::api::core::v1::Service;
    use serde_json::{Value, json};

    use super::*;

    pub fn resource(spec: Value) -> EmbeddingTable {
        let uid = "0a1b2c3d-0000-4000-8000-000000000000";
        let metadata = json!({"name": "movies", "namespace": "ml", "uid": uid, "generation": 3});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    pub fn table(spec: Value) -> Table {
        Table::check(&resource(spec)).unwrap()
    }

    pub fn serving(mut spec: Value) -> Table {
        spec["dimension"] = json!(8);
        let store = json!({"url": "s3://bucket", "credentialsSecret": "source-keys"});
        spec["follow"] = json!({"table": "source", "objectStore": store});
        table(spec)
    }

    #[test]
    fn a_bad_spec_is_still_a_resource_and_its_error_names_the_cause() {
        let error = |spec| Table::check(&resource(spec)).err().unwrap().message;
        assert!(error(json!({"dimension": 8, "storage": {"size": "9000Pi"}})).contains("9000Pi"));
        assert!(error(json!({"dimension": 8, "checkpoints": {"schedule": "often"}})).contains("often"));
    }

    #[test]
    fn a_recreated_table_shares_nothing_with_the_old_one() {
        let old = table(json!({"dimension": 8}));
        let mut recreated = resource(json!({"dimension": 8}));
        recreated.metadata.uid = Some("ffffffff-0000-4000-8000-000000000000".into());
        let new = Table::check(&recreated).unwrap();

        let service = Service { metadata: old.child(old.name()), ..Default::default() };
        assert!(old.owns(&service) && !new.owns(&service));
        assert_ne!(old.data_volume_name(), new.data_volume_name());
        assert_ne!(old.selector(), new.selector());
    }
}
