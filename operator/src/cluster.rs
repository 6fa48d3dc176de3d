//! The API server, behind caches that let an idle operator leave it alone.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::{Code, Context, Result};
use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::errands::Errands;
use crate::settings::Settings;

const FIELD_MANAGER: &str = "embank-operator";
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// No stored object has this version, and creating one ignores it. So an apply that names it can
/// create an object, but not change one.
const ABSENT: &str = "1";

pub trait Object:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

pub struct Cluster {
    client: Client,
    pub settings: Settings,
    pub errands: Errands,
    stores: HashMap<TypeId, Box<dyn Any + Send + Sync>>,
    /// By uid, a digest of what was last applied and what became of it. While neither changes, another
    /// apply would do nothing. Comparing the two instead would trip over the server's defaults.
    applied: Arc<Mutex<HashMap<Option<String>, blake3::Hash>>>,
    /// By table uid, the first shard that has no pod, and since when. No object records that.
    absences: Arc<Mutex<HashMap<String, (usize, Instant)>>>,
}

impl Cluster {
    pub fn new(client: Client, settings: Settings, errands: Errands) -> Self {
        Self {
            client,
            settings,
            errands,
            stores: HashMap::new(),
            applied: Arc::default(),
            absences: Arc::default(),
        }
    }

    /// Keeps a cache of these objects from now on, and returns once it is full.
    pub async fn watch<K: Object>(
        &mut self,
        config: watcher::Config,
        changed: impl Fn(&K) + Send + 'static,
    ) -> Result<()> {
        let api = match &self.settings.namespace {
            Some(namespace) => self.api::<K>(namespace),
            None => Api::all(self.client.clone()),
        };
        let ((store, writer), applied, kind) = (reflector::store(), self.applied.clone(), K::kind(&()));
        let absences = self.absences.clone();
        let events = watcher(api, config.page_size(100)).default_backoff();
        let mut events =
            events.modify(|object| object.meta_mut().managed_fields = None).reflect(writer).boxed();
        tokio::spawn(async move {
            // The cache shows a fresh list only once that is whole.
            let mut listed = Vec::new();
            while let Some(event) = events.next().await {
                match event {
                    Ok(watcher::Event::Init) => listed.clear(),
                    Ok(watcher::Event::InitApply(object)) => listed.push(object),
                    Ok(watcher::Event::InitDone) => std::mem::take(&mut listed).iter().for_each(&changed),
                    Ok(watcher::Event::Apply(object)) => changed(&object),
                    Ok(watcher::Event::Delete(object)) => {
                        applied.lock().remove(&object.uid());
                        absences.lock().remove(&object.uid().unwrap_or_default());
                        changed(&object);
                    }
                    Err(error) => tracing::warn!("watching kind {}: {error}", K::kind(&())),
                }
            }
        });
        let listing = format!("listing kind {kind}; is its CRD installed, and does RBAC allow it?");
        let filled = tokio::time::timeout(FIRST_LIST_TIMEOUT, store.wait_until_ready()).await;
        filled.or_code(Code::Unavailable, &listing)?.or_code(Code::Internal, &listing)?;
        self.stores.insert(TypeId::of::<K>(), Box::new(store));
        Ok(())
    }

    pub fn store<K: Object>(&self) -> &Store<K> {
        let store = self.stores.get(&TypeId::of::<K>()).and_then(|store| store.downcast_ref());
        store.expect("every kind is watched before the first reconcile")
    }

    /// How long that shard has been the table's first without a pod.
    pub fn absent_for(&self, table_uid: &str, shard: Option<usize>) -> Duration {
        let mut absences = self.absences.lock();
        let known = absences.remove(table_uid).filter(|(known, _)| Some(*known) == shard);
        let since = known.map_or_else(Instant::now, |(_, since)| since);
        absences.extend(shard.map(|shard| (table_uid.into(), (shard, since))));
        since.elapsed()
    }

    pub fn api<K: Object>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub fn cached<K: Object>(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.store().get(&ObjectRef::new(name).within(namespace))
    }

    /// Also finds an object that has only just been made, or that lacks our labels.
    pub async fn get<K: Object>(&self, namespace: &str, name: &str) -> kube::Result<Option<Arc<K>>> {
        match self.cached(namespace, name) {
            None => Ok(self.api(namespace).get_opt(name).await?.map(Arc::new)),
            found => Ok(found),
        }
    }

    /// Changes only the very version that `existing` is. So it neither takes over an object that
    /// someone has made since, nor undoes an edit that it hasn't seen.
    pub async fn apply<K: Object>(&self, existing: Option<Arc<K>>, mut desired: K) -> kube::Result<Arc<K>> {
        let wanted = json!(desired);
        let digest = |stored: &K| {
            let mut stored = json!(stored);
            stored["status"].take();
            stored["metadata"]["resourceVersion"].take();
            stored["metadata"]["managedFields"].take();
            blake3::hash(json!([wanted, stored]).to_string().as_bytes())
        };
        if let Some(existing) = &existing
            && self.applied.lock().get(&existing.uid()) == Some(&digest(existing))
        {
            return Ok(existing.clone());
        }
        let version = existing.and_then(|existing| existing.resource_version());
        desired.meta_mut().resource_version = Some(version.unwrap_or(ABSENT.into()));
        let api = self.api::<K>(&desired.namespace().unwrap_or_default());
        let stored = api.patch(&desired.name_any(), &forced(), &Patch::Apply(&desired)).await?;
        self.applied.lock().insert(stored.uid(), digest(&stored));
        Ok(Arc::new(stored))
    }

    /// Fails with a conflict if the resource has changed, so that no transition is reported twice.
    pub async fn write_status<K: Object>(&self, resource: &K, status: &impl Serialize) -> kube::Result<()> {
        let metadata = json!({"resourceVersion": resource.resource_version()});
        let patch = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "status": status});
        let api = self.api::<K>(&resource.namespace().unwrap_or_default());
        api.patch_status(&resource.name_any(), &forced(), &Patch::Apply(patch)).await.map(drop)
    }

    /// Logs a message, and publishes it as an event.
    pub async fn announce(&self, resource: &impl Object, type_: EventType, reason: &str, message: &str) {
        tracing::info!(namespace = resource.namespace(), name = resource.name_any(), reason, "{message}");
        let reporter =
            Reporter { controller: FIELD_MANAGER.into(), instance: Some(self.settings.identity.clone()) };
        // The API server's limit.
        let note = message[..message.floor_char_boundary(1024)].into();
        let event = Event {
            type_,
            reason: reason.into(),
            note: Some(note),
            action: "Reconcile".into(),
            secondary: None,
        };
        // A recorder that had seen the reason before would repeat the old message.
        let recorder = Recorder::new(self.client.clone(), reporter);
        if let Err(error) = recorder.publish(&event, &resource.object_ref(&())).await {
            tracing::warn!("publishing an event: {error}");
        }
    }
}

fn forced() -> PatchParams {
    PatchParams::apply(FIELD_MANAGER).force()
}
