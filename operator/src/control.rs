//! Watches the cluster, and runs a reconcile for whatever changed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use embank_api::Result;
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::runtime::controller::{self, Action, applier};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;
use kube::{Client, ResourceExt};

use crate::cluster::{Cluster, Object};
use crate::crd::{EmbeddingCheckpoint, EmbeddingTable};
use crate::errands::Errands;
use crate::objects::PodMonitor;
use crate::settings::Settings;
use crate::table::{TABLE_LABEL, UID_LABEL};
use crate::{checkpoints, metrics, tables};

const CONFLICT_PAUSE: Duration = Duration::from_secs(1);
const FAILURE_PAUSE: Duration = Duration::from_secs(10);

/// Ends only with an error.
pub async fn run(client: Client, settings: Settings, published: metrics::Tables) -> Result<()> {
    let ((tables, changed_tables), (checkpoints, changed_checkpoints)) = (unbounded(), unbounded());
    let mut cluster = Cluster::new(client, settings, Errands::new(tables.clone()));
    watch_resources::<EmbeddingTable>(&mut cluster, tables.clone()).await?;
    watch_resources::<EmbeddingCheckpoint>(&mut cluster, checkpoints).await?;
    watch_children::<StatefulSet>(&mut cluster, &tables).await?;
    watch_children::<Pod>(&mut cluster, &tables).await?;
    watch_children::<PersistentVolumeClaim>(&mut cluster, &tables).await?;
    watch_children::<Service>(&mut cluster, &tables).await?;
    watch_children::<ConfigMap>(&mut cluster, &tables).await?;
    watch_children::<Secret>(&mut cluster, &tables).await?;
    watch_children::<PodDisruptionBudget>(&mut cluster, &tables).await?;
    watch_children::<NetworkPolicy>(&mut cluster, &tables).await?;
    if cluster.settings.pod_monitor_labels.is_some() {
        watch_children::<PodMonitor>(&mut cluster, &tables).await?;
    }
    published.get_or_init(|| cluster.store().clone());
    let cluster = Arc::new(cluster);
    tokio::join!(
        control(cluster.clone(), changed_tables, tables::reconcile),
        control(cluster, changed_checkpoints, checkpoints::reconcile),
    );
    Ok(())
}

type Queue<K> = UnboundedSender<ObjectRef<K>>;

async fn watch_resources<K: Object>(cluster: &mut Cluster, queue: Queue<K>) -> Result<()> {
    let changed = move |resource: &K| drop(queue.unbounded_send(ObjectRef::from_obj(resource)));
    cluster.watch(watcher::Config::default(), changed).await
}

async fn watch_children<K: Object>(cluster: &mut Cluster, tables: &Queue<EmbeddingTable>) -> Result<()> {
    let tables = tables.clone();
    let changed = move |child: &K| {
        if let Some((name, namespace)) = child.labels().get(TABLE_LABEL).zip(child.namespace()) {
            let _ = tables.unbounded_send(ObjectRef::new(name).within(&namespace));
        }
    };
    cluster.watch(watcher::Config::default().labels(UID_LABEL), changed).await
}

async fn control<K: Object, F: Future<Output = kube::Result<Action>>>(
    cluster: Arc<Cluster>,
    changes: UnboundedReceiver<ObjectRef<K>>,
    reconcile: fn(Arc<K>, Arc<Cluster>) -> F,
) {
    let retry = |resource: Arc<K>, error: &kube::Error, _| match error {
        // The cache was behind, and is about to catch up.
        kube::Error::Api(refusal) if refusal.is_conflict() || refusal.is_not_found() => {
            Action::requeue(CONFLICT_PAUSE)
        }
        _ => {
            tracing::warn!(namespace = resource.namespace(), name = resource.name_any(), "{error}");
            Action::requeue(FAILURE_PAUSE)
        }
    };
    let config = controller::Config::default().concurrency(16).debounce(Duration::from_millis(200));
    let (store, changes) = (cluster.store::<K>().clone(), changes.map(Ok::<_, Infallible>));
    applier(
        |resource, cluster| Box::pin(reconcile(resource, cluster)),
        retry,
        cluster,
        store,
        changes,
        config,
    )
    .for_each(async |_| ())
    .await;
}
