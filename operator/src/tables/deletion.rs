//! Deleting a table: a final checkpoint if it has a bucket, then its `deletionPolicy`.
//!
//! The claims have no owner, and are removed only here. Were they the StatefulSet's, deleting that by
//! mistake would delete the data.

use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{CheckpointRequest, CheckpointState};
use embank_api::spec::DeletionPolicy;
use embank_api::{Code, Result};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::controller::Action;
use kube::runtime::events::EventType::{Normal, Warning};
use serde_json::json;

use super::{Children, Findings, TableNode, status, survey, volumes};
use crate::cluster::Cluster;
use crate::crd::EmbeddingTable;
use crate::problem::Reason;
use crate::table::{Table, UID_LABEL};

const FINALIZER: &str = "embank.dev/deletion";
const SKIP_ANNOTATION: &str = "embank.dev/skip-final-checkpoint";
const POLL_PERIOD: Duration = Duration::from_secs(2);
/// A checkpoint that fails at once mustn't be asked for at every poll.
const RETRY_SECONDS: i64 = 30;

fn takes_final_checkpoint(resource: &EmbeddingTable) -> bool {
    !resource.follows() && resource.spec.0["checkpoints"]["objectStore"].is_object()
}

fn has_finalizer(resource: &EmbeddingTable, name: &str) -> bool {
    resource.finalizers().iter().any(|finalizer| finalizer == name)
}

/// Gives a finalizer only to a table that needs one, so that the others can go without the operator.
pub async fn prepare(resource: Arc<EmbeddingTable>, cluster: &Cluster) -> kube::Result<Arc<EmbeddingTable>> {
    let needed = takes_final_checkpoint(&resource)
        || resource.spec.0["deletionPolicy"] == json!(DeletionPolicy::Delete);
    if needed == has_finalizer(&resource, FINALIZER) {
        return Ok(resource);
    }
    set_finalizer(&resource, cluster, needed).await.map(Arc::new)
}

async fn set_finalizer(
    resource: &EmbeddingTable,
    cluster: &Cluster,
    present: bool,
) -> kube::Result<EmbeddingTable> {
    let others = resource.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
    let finalizers = Vec::from_iter(others.chain(present.then_some(FINALIZER)));
    let patch =
        json!({"metadata": {"resourceVersion": resource.resource_version(), "finalizers": finalizers}});
    let tables = cluster.api(&resource.namespace().unwrap_or_default());
    tables.patch(&resource.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await
}

enum Next {
    Wait,
    FollowPolicy,
    KeepVolumes,
}

pub async fn finalize(resource: &EmbeddingTable, cluster: &Cluster) -> kube::Result<Action> {
    if !has_finalizer(resource, FINALIZER) {
        return Ok(Action::await_change());
    }
    if let Ok(table) = &Table::outline(resource) {
        let children = Children { cluster, table };
        match secure_data(resource, &children).await? {
            Next::Wait => return Ok(Action::requeue(POLL_PERIOD)),
            Next::FollowPolicy if table.spec.deletion_policy == DeletionPolicy::Delete => {
                volumes::delete_except(&children, &[]).await?
            }
            Next::FollowPolicy | Next::KeepVolumes => {
                let message = format!("the volumes stay, with the label {UID_LABEL}={}", table.identity.uid);
                cluster.announce(resource, Normal, "VolumesRetained", &message).await;
            }
        }
    }
    set_finalizer(resource, cluster, false).await?;
    Ok(Action::await_change())
}

async fn secure_data(resource: &EmbeddingTable, children: &Children<'_>) -> kube::Result<Next> {
    let Children { cluster, table } = *children;
    if is_orphaning(resource, children).await? {
        return Ok(Next::KeepVolumes);
    }
    let skipped = resource.annotations().get(SKIP_ANNOTATION).is_some_and(|value| value == "true");
    if skipped || !takes_final_checkpoint(resource) {
        return Ok(Next::FollowPolicy);
    }
    // A foreground deletion removes the pods before anything can stop it. They are made again after it.
    if has_finalizer(resource, "foregroundDeletion") {
        return Ok(Next::Wait);
    }
    // The deadline must run, and the pods may well answer, whatever the API server does.
    let (findings, _) = survey(resource, cluster).await;
    let hindrance = findings.not_ready.as_ref().filter(|problem| problem.reason.is_fault());
    if hindrance.is_some() && is_namespace_terminating(children).await {
        return Ok(Next::KeepVolumes);
    }
    // It isn't known ever to have served, so waiting is likely in vain. But it may have.
    if !table.created && findings.ready_shards == 0 {
        return Ok(Next::KeepVolumes);
    }
    let deleted = resource.metadata.deletion_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
    let shard = TableNode::connect(children, &table.first_pod_name()).await;
    let outcome = cluster.errands.latest(resource, async move { final_checkpoint(shard?, deleted).await });
    let why = match outcome.unwrap_or_else(|| Err(Code::Unavailable.error("shard 0 hasn't answered yet"))) {
        Ok(message) => {
            cluster.announce(resource, Normal, "FinalCheckpoint", &message).await;
            return Ok(Next::FollowPolicy);
        }
        Err(error) => hindrance.map_or(error.message, |problem| problem.message.clone()),
    };
    let started = resource.status.as_ref().and_then(|status| status.deletion_started_at.as_ref());
    let waited = started.map_or(0, |started| Timestamp::now().duration_since(started.0).as_secs());
    if waited >= table.spec.final_checkpoint.deadline_seconds.into() {
        let message = format!("the deadline passed without a final checkpoint: {why}");
        cluster.announce(resource, Warning, "FinalCheckpointMissed", &message).await;
        return Ok(Next::KeepVolumes);
    }
    let message = format!("waiting for the final checkpoint, unless annotated {SKIP_ANNOTATION}=true: {why}");
    status::report(
        resource,
        Findings { not_ready: Some(Reason::Deleting.because(message)), ..findings },
        cluster,
    )
    .await?;
    Ok(Next::Wait)
}

/// `--cascade=orphan` asks for the pods to go on. The garbage collector may have finished with it.
async fn is_orphaning(resource: &EmbeddingTable, children: &Children<'_>) -> kube::Result<bool> {
    let table = children.table;
    let set = children.cluster.api::<StatefulSet>(children.namespace()).get_opt(&table.name()).await?;
    let disowned =
        set.is_some_and(|set| set.labels().get(UID_LABEL) == Some(&table.identity.uid) && !table.owns(&set));
    Ok(disowned || has_finalizer(resource, "orphan"))
}

/// Then the pods and volumes are going, and can't be made again. A trial creation shows it, with no
/// need of a permission outside the namespace.
async fn is_namespace_terminating(children: &Children<'_>) -> bool {
    let trial =
        ConfigMap { metadata: children.table.child(children.table.manifest_name()), ..Default::default() };
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    let outcome = children.cluster.api(children.namespace()).create(&dry_run, &trial).await;
    let Err(kube::Error::Api(refusal)) = outcome else { return false };
    refusal
        .details
        .iter()
        .flat_map(|details| &details.causes)
        .any(|cause| cause.reason == "NamespaceTerminating")
}

/// Fails until the checkpoint is complete. It is found again by its name, so a restart loses nothing.
async fn final_checkpoint(shard: TableNode, deleted: Timestamp) -> Result<String> {
    let waiting = |message: String| Err(Code::Unavailable.error(message));
    let all = shard.checkpoints().await?;
    let name = Some(deleted.strftime("final-%Y%m%d-%H%M%S").to_string());
    let worth_waiting_for = all.iter().rfind(|checkpoint| checkpoint.name == name).filter(|checkpoint| {
        let is_recent = Timestamp::now().as_second() < checkpoint.created_at.as_second() + RETRY_SECONDS;
        // The node goes on trying to upload one that its volumes hold.
        checkpoint.state != CheckpointState::Failed || checkpoint.local || is_recent
    });
    let checkpoint = match worth_waiting_for {
        Some(checkpoint) => checkpoint.clone(),
        None => shard.take_checkpoint(&CheckpointRequest { name, step: None }, None).await?,
    };
    match (checkpoint.url, checkpoint.error) {
        (Some(url), _) => Ok(format!("the final checkpoint is at {url}")),
        (None, Some(error)) => waiting(error),
        (None, None) => waiting(format!("checkpoint {} isn't in the bucket yet", checkpoint.id)),
    }
}
