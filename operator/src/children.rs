//! Reads and writes the objects of one table, and refuses any that belong to something else.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::readiness::{NotReady, Reason};
use crate::table::{Table, UID_LABEL};

pub const FIELD_MANAGER: &str = "embank-operator";

pub trait Child:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned
{
}

impl<K> Child for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
{
}

pub struct Children<'a> {
    pub client: &'a Client,
    pub table: &'a Table,
}

impl Children<'_> {
    fn api<K: Child>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.table.identity.namespace)
    }

    /// Asks the API server and not a cache, which could miss a Secret that was just made.
    pub async fn get<K: Child>(&self, name: &str) -> Result<Option<K>, NotReady> {
        match self.api::<K>().get_opt(name).await? {
            Some(object) if !self.table.owns(&object) => Err(Reason::NameTaken
                .because(format!("{} {name} already exists and doesn't belong to this table", K::kind(&())))),
            found => Ok(found),
        }
    }

    pub async fn apply<K: Child>(&self, desired: K) -> Result<K, NotReady> {
        let existing = self.get(&desired.name_any()).await?;
        self.apply_over(existing.as_ref(), desired).await
    }

    /// `existing` comes from [`Self::get`]. Fields are forced only on that very object, so one that
    /// someone else has made since is not overwritten.
    pub async fn apply_over<K: Child>(&self, existing: Option<&K>, mut desired: K) -> Result<K, NotReady> {
        desired.meta_mut().uid = existing.and_then(ResourceExt::uid);
        let parameters = PatchParams { force: existing.is_some(), ..PatchParams::apply(FIELD_MANAGER) };
        Ok(self.api().patch(&desired.name_any(), &parameters, &Patch::Apply(&desired)).await?)
    }

    pub async fn pods(&self, set: &StatefulSet) -> Result<Vec<Pod>, NotReady> {
        let labelled = ListParams::default().labels(&format!("{UID_LABEL}={}", self.table.identity.uid));
        let mut pods = self.api::<Pod>().list(&labelled).await?.items;
        // A copy made for debugging may have the labels too.
        pods.retain(|pod| {
            pod.owner_references().iter().any(|owner| Some(&owner.uid) == set.meta().uid.as_ref())
        });
        Ok(pods)
    }

    /// A pod that has changed raises an event, and is judged again.
    pub async fn delete_unless_changed(&self, pod: &Pod) -> Result<(), NotReady> {
        let unchanged = Preconditions { uid: pod.uid(), resource_version: pod.resource_version() };
        match self
            .api::<Pod>()
            .delete(&pod.name_any(), &DeleteParams::default().preconditions(unchanged))
            .await
        {
            Err(kube::Error::Api(refusal)) if refusal.is_conflict() || refusal.is_not_found() => Ok(()),
            outcome => Ok(outcome.map(drop)?),
        }
    }
}
