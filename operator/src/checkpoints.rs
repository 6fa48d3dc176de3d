//! Takes the checkpoint that an `EmbeddingCheckpoint` asks for, and reports how that goes.

use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{Checkpoint, CheckpointRequest, CheckpointState};
use embank_api::{Code, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use kube::runtime::events::EventType;

use crate::cluster::Cluster;
use crate::conditions::Conditions;
use crate::crd::{CheckpointStatus, EmbeddingCheckpoint, EmbeddingTable, Phase};
use crate::table::Table;
use crate::tables::{Children, TableNode};

const POLL_PERIOD: Duration = Duration::from_secs(2);

pub async fn reconcile(resource: Arc<EmbeddingCheckpoint>, cluster: Arc<Cluster>) -> kube::Result<Action> {
    let previous = resource.status.clone().unwrap_or_default();
    if matches!(previous.phase, Phase::Complete | Phase::Failed) {
        return Ok(Action::await_change());
    }
    let mut status = previous.clone();
    let (phase, message) = match advance(&resource, &cluster, &mut status).await {
        Ok(checkpoint) => {
            status.checkpoint = Some((&checkpoint).into());
            judge(checkpoint)
        }
        // A wrong token or certificate may only be on its way to the pod.
        Err(error) if matches!(error.code, Code::InvalidRequest | Code::Conflict) => {
            (Phase::Failed, error.message)
        }
        Err(error) => (previous.phase, error.message),
    };
    let conditions = Conditions {
        previous: &previous.conditions,
        generation: resource.metadata.generation,
        now: Timestamp::now(),
    };
    let ready = conditions.make("Ready", Some(phase == Phase::Complete), &format!("{phase:?}"), &message);
    (status.phase, status.conditions) = (phase, vec![ready.clone()]);
    if status != previous {
        cluster.write_status(&*resource, &status).await?;
        if conditions.is_transition(&ready) {
            let severity = if phase == Phase::Failed { EventType::Warning } else { EventType::Normal };
            cluster.announce(&*resource, severity, &ready.reason, &ready.message).await;
        }
    }
    Ok(Action::requeue(POLL_PERIOD))
}

async fn advance(
    resource: &EmbeddingCheckpoint,
    cluster: &Cluster,
    status: &mut CheckpointStatus,
) -> Result<Checkpoint> {
    let name = &resource.spec.table;
    let table = cluster.cached::<EmbeddingTable>(&resource.namespace().unwrap_or_default(), name);
    let uid = table.as_ref().and_then(|table| table.uid());
    ensure!(status.table_uid.is_none() || status.table_uid == uid, Conflict, "table {name} was deleted");
    let table = table.ok_or_else(|| Code::Unavailable.error(format!("there is no table {name}")))?;
    let table = &Table::outline(&table)?;
    ensure!(
        !table.follows,
        InvalidRequest,
        "table {name} only serves another's checkpoints; name its source instead"
    );
    let shard = TableNode::connect(&Children { cluster, table }, &table.first_pod_name()).await?;
    let Some(taken) = &status.checkpoint else {
        let request = CheckpointRequest { name: Some(resource.name_any()), step: resource.spec.step };
        // With this key, an operator that died before it could write the status finds the same one.
        let checkpoint = shard.take_checkpoint(&request, resource.uid().as_deref()).await?;
        status.table_uid = uid;
        return Ok(checkpoint);
    };
    let found = shard.checkpoints().await?.into_iter().find(|checkpoint| checkpoint.id.as_str() == taken.id);
    found.ok_or_else(|| Code::Conflict.error(format!("the table no longer has checkpoint {}", taken.id)))
}

fn judge(checkpoint: Checkpoint) -> (Phase, String) {
    let (phase, state) = match checkpoint.state {
        CheckpointState::Pending => (Phase::Running, "is being written"),
        CheckpointState::Local => (Phase::Running, "is being uploaded"),
        CheckpointState::Complete => (Phase::Complete, "is complete"),
        CheckpointState::Failed => (Phase::Failed, "failed"),
    };
    let why = checkpoint.error.map(|error| format!(": {error}")).unwrap_or_default();
    (phase, format!("checkpoint {} {state}{why}", checkpoint.id))
}
