//! Reads and writes the objects of one table, and refuses any that belong to something else.

use std::sync::Arc;

use embank_api::manifest::KIND;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, Preconditions};

use crate::cluster::{Cluster, Object};
use crate::problem::{Halt, Reason};
use crate::table::{PodSet, Table, UID_LABEL};

pub struct Children<'a> {
    pub cluster: &'a Cluster,
    pub table: &'a Table,
}

impl Children<'_> {
    pub fn namespace(&self) -> &str {
        &self.table.identity.namespace
    }

    pub async fn get<K: Object>(&self, name: &str) -> Result<Option<Arc<K>>, Halt> {
        let found = self.cluster.get::<K>(self.namespace(), name).await?;
        let Some(object) = found.as_deref().filter(|object| !self.table.owns(*object)) else {
            return Ok(found);
        };
        let kind = K::kind(&());
        let is_leftover = object
            .owner_references()
            .iter()
            .any(|owner| owner.kind == KIND && owner.name == self.table.name());
        Err(Halt::Stuck(if is_leftover {
            Reason::Starting.because(format!("{kind} {name} of an earlier table is still being removed"))
        } else {
            Reason::NameTaken
                .because(format!("{kind} {name} already exists and doesn't belong to this table"))
        }))
    }

    /// For pods and claims, which the StatefulSet makes.
    pub fn cached<K: Object>(&self, name: &str) -> Option<Arc<K>> {
        let found = self.cluster.cached::<K>(self.namespace(), name);
        found.filter(|object| object.labels().get(UID_LABEL) == Some(&self.table.identity.uid))
    }

    /// In order, with an entry for each that should exist.
    pub fn pods(&self, set: &PodSet) -> Vec<Option<Arc<Pod>>> {
        set.pod_names().map(|name| self.cached(&name)).collect()
    }

    /// Also those whose pods have gone.
    pub fn data_claims(&self) -> Vec<Arc<PersistentVolumeClaim>> {
        let start = self.table.data_claim_name("");
        let all = self.cluster.store::<PersistentVolumeClaim>().state().into_iter();
        let named = all.filter(|claim| claim.name_any().starts_with(&start));
        named.filter(|claim| claim.labels().get(UID_LABEL) == Some(&self.table.identity.uid)).collect()
    }

    pub async fn apply<K: Object>(&self, desired: K) -> Result<(), Halt> {
        let existing = self.get(&desired.name_any()).await?;
        Ok(self.cluster.apply(existing, desired).await.map(drop)?)
    }

    pub async fn remove<K: Object>(&self, name: &str) -> Result<(), Halt> {
        match self.cached::<K>(name).filter(|object| self.table.owns(&**object)) {
            Some(object) => Ok(self.delete_unless_changed(&*object, DeleteParams::background()).await?),
            None => Ok(()),
        }
    }

    /// An object that has changed raises an event, and is judged again.
    pub async fn delete_unless_changed<K: Object>(&self, object: &K, how: DeleteParams) -> kube::Result<()> {
        let unchanged = Preconditions { uid: object.uid(), resource_version: object.resource_version() };
        match self
            .cluster
            .api::<K>(self.namespace())
            .delete(&object.name_any(), &how.preconditions(unchanged))
            .await
        {
            Err(kube::Error::Api(refusal)) if refusal.is_not_found() => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
