//! The control loop: make a table's objects match its spec, then report what they do.

use std::sync::Arc;
use std::time::Duration;

use embank_api::manifest::{API_VERSION, KIND};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Pod, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::{Controller, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::children::{Children, FIELD_MANAGER};
use crate::objects::{self, NodeImage, secrets};
use crate::readiness::{self, NotReady};
use crate::resource::{EmbeddingTable, Status};
use crate::status::{self, Findings};
use crate::table::{TABLE_LABEL, Table, UID_LABEL};
use crate::{checkpoints, credentials};

/// Checkpoints raise no event, and neither do Secrets, which the operator may not list.
const POLL_PERIOD: Duration = Duration::from_secs(15);

struct Operator {
    client: Client,
    image: NodeImage,
}

/// Runs until SIGTERM or SIGINT.
pub async fn watch(client: Client, image: NodeImage) {
    let ours = watcher::Config::default().labels(UID_LABEL);
    let table_of = |pod: Pod| Some(ObjectRef::new(pod.labels().get(TABLE_LABEL)?).within(&pod.namespace()?));
    Controller::new(Api::<EmbeddingTable>::all(client.clone()), watcher::Config::default())
        .owns(Api::<StatefulSet>::all(client.clone()), ours.clone())
        .watches(Api::<Pod>::all(client.clone()), ours, table_of)
        .with_config(controller::Config::default().concurrency(16).debounce(Duration::from_millis(200)))
        .shutdown_on_signal()
        .run(reconcile, |_, _, _| Action::requeue(POLL_PERIOD), Arc::new(Operator { client, image }))
        .for_each(async |outcome| match outcome {
            // The pods of a deleted table still raise events.
            Ok(_) | Err(controller::Error::ObjectNotFound(_)) => {}
            Err(error) => tracing::warn!(error = &error as &dyn std::error::Error),
        })
        .await;
}

async fn reconcile(resource: Arc<EmbeddingTable>, operator: Arc<Operator>) -> kube::Result<Action> {
    // The garbage collector is removing the table's objects. Don't make them again.
    if resource.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let findings = (converge(&resource, &operator).await)
        .unwrap_or_else(|problem| Findings { readiness: Err(problem), checkpoints: None });
    let status = status::next(&resource, findings, Timestamp::now());
    if resource.status.as_ref() != Some(&status) {
        write_status(&operator.client, &resource, &status).await?;
    }
    Ok(Action::requeue(POLL_PERIOD))
}

async fn converge(resource: &EmbeddingTable, operator: &Operator) -> Result<Findings, NotReady> {
    let table = &Table::check(resource)?;
    let children = Children { client: &operator.client, table };

    children.apply(objects::service(table)).await?;
    children.apply(objects::headless_service(table)).await?;
    let (tls, auth) = ensure_secrets(&children).await?;
    let manifest = children.apply(objects::config_map(table)?).await?;
    let fingerprint = objects::fingerprint(&manifest, [&tls, &auth]);
    let set = children.apply(objects::stateful_set(table, &operator.image, fingerprint)?).await?;

    let pods = children.pods(&set).await?;
    for pod in readiness::stranded(&set, &pods) {
        children.delete_unless_changed(pod).await?;
    }
    let readiness = readiness::assess(table, &set, &pods);
    let checkpoints = if readiness.is_ok() { checkpoints::list(table, &auth).await } else { None };
    Ok(Findings { readiness, checkpoints })
}

/// The second Secret copies its `ca.crt` from the first as stored, so they agree after a crash between them.
async fn ensure_secrets(children: &Children<'_>) -> Result<(Secret, Secret), NotReady> {
    let table = children.table;
    let tls = match children.get(&table.tls_secret_name()).await? {
        Some(tls) => tls,
        None => {
            let certificates = credentials::issue_certificates(table, Timestamp::now())?;
            children.apply_over(None, secrets::tls(table, certificates)).await?
        }
    };
    let ca = secrets::text(&tls, secrets::CA_CERTIFICATE).unwrap_or_default();
    let existing = children.get(&table.auth_secret_name()).await?;
    let auth = secrets::auth(table, ca, existing.as_ref(), credentials::new_token);
    let auth = match existing {
        // Writing back what was read could undo an edit made in between.
        Some(existing) if existing.data == auth.data => existing,
        _ => children.apply_over(existing.as_ref(), auth).await?,
    };
    Ok((tls, auth))
}

async fn write_status(client: &Client, resource: &EmbeddingTable, status: &Status) -> kube::Result<()> {
    let (namespace, name) = (resource.namespace().unwrap_or_default(), resource.name_any());
    // The uid keeps this status off a newer table of the same name.
    let metadata = json!({"uid": resource.uid()});
    let patch = json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status});
    Api::<EmbeddingTable>::namespaced(client.clone(), &namespace)
        .patch_status(&name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(patch))
        .await?;
    for condition in &status.conditions {
        tracing::info!(namespace, table = name, reason = condition.reason, "{}", condition.message);
    }
    Ok(())
}
