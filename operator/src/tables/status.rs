//! Turns what a reconcile found into the resource's status, and its transitions into events.

use embank_api::checkpoint::{self, Checkpoint, LATEST};
use embank_api::spec::ByteSize;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::events::EventType;

use crate::cluster::Cluster;
use crate::conditions::{Conditions, time};
use crate::crd::{CheckpointSummary, EmbeddingTable, ReshardingStatus, TableStatus};
use crate::problem::{Problem, Reason};

const READY: &str = "Ready";
const PROGRESSING: &str = "Progressing";
const DEGRADED: &str = "Degraded";
const CHECKPOINTED: &str = "Checkpointed";

#[derive(Default)]
pub struct Findings {
    pub not_ready: Option<Problem>,
    /// What is amiss or under way, but doesn't keep the table from serving.
    pub remarks: Vec<Problem>,
    /// Whether the nodes are at something that they raise no event for, and that is worth a close watch.
    pub is_changing: bool,
    pub shards: Option<u32>,
    pub resharding: Option<ReshardingStatus>,
    pub version: Option<CheckpointSummary>,
    pub following: Option<String>,
    pub ready_shards: u32,
    /// Whether every shard serves, whatever else is amiss.
    pub is_whole: bool,
    pub volume_size: Option<ByteSize>,
    /// Absent when the table couldn't be asked.
    pub checkpoints: Option<Vec<Checkpoint>>,
}

impl Findings {
    /// Begins with what only the nodes can correct, since they may not answer.
    pub fn known(resource: &EmbeddingTable) -> Self {
        let TableStatus { shards, resharding, version, following, .. } =
            resource.status.clone().unwrap_or_default();
        Self { shards, resharding, version, following, ..Default::default() }
    }
}

/// An event.
type News = (EventType, String, String);

pub async fn report(resource: &EmbeddingTable, findings: Findings, cluster: &Cluster) -> kube::Result<()> {
    let (status, news) = next(resource, findings, Timestamp::now());
    if resource.status.as_ref() != Some(&status) {
        cluster.write_status(resource, &status).await?;
    }
    for (severity, reason, message) in news {
        cluster.announce(resource, severity, &reason, &message).await;
    }
    Ok(())
}

fn next(resource: &EmbeddingTable, findings: Findings, now: Timestamp) -> (TableStatus, Vec<News>) {
    let previous = resource.status.clone().unwrap_or_default();
    let generation = resource.metadata.generation;
    let builder = Conditions { previous: &previous.conditions, generation, now };
    let Findings { not_ready, remarks, ready_shards, is_whole, volume_size, checkpoints, .. } = findings;
    let condition = |kind, problem: Option<&Problem>, (reason, message)| {
        let holds = Some(problem.is_some() != (kind == READY));
        match problem {
            Some(problem) => builder.make(kind, holds, &format!("{:?}", problem.reason), &problem.message),
            None => builder.make(kind, holds, reason, message),
        }
    };
    let first = |fault| not_ready.iter().chain(&remarks).find(|problem| problem.reason.is_fault() == fault);
    let mut conditions = vec![
        condition(READY, not_ready.as_ref(), ("Serving", "every shard is serving")),
        condition(PROGRESSING, first(false), ("Idle", "no change is under way")),
        condition(DEGRADED, first(true), ("Healthy", "nothing needs attention")),
    ];
    conditions.extend((!resource.follows()).then(|| checkpointed(&builder, checkpoints.as_deref())));
    let news = conditions.iter().filter(|condition| builder.is_transition(condition));
    let news = news.filter_map(|it| Some((severity(it)?, it.reason.clone(), it.message.clone())));
    let mut news = Vec::from_iter(news);
    let deleting = not_ready.as_ref().is_some_and(|problem| problem.reason == Reason::Deleting);
    let status = TableStatus {
        observed_generation: generation,
        conditions,
        created: previous.created || is_whole,
        last_checkpoint: match checkpoints {
            Some(all) => checkpoint::select(&all, LATEST).ok().map(Into::into),
            None => previous.last_checkpoint,
        },
        shards: findings.shards,
        resharding: findings.resharding,
        version: findings.version,
        following: findings.following,
        ready_shards,
        volume_size: volume_size.map(|size| size.to_string()).or(previous.volume_size),
        deletion_started_at: previous.deletion_started_at.or(deleting.then(|| time(now.as_second()))),
    };
    news.extend(moved((previous.shards, previous.resharding), &status));
    (status, news)
}

/// Each phase of a move that is seen, and its end.
fn moved((shards, resharding): (Option<u32>, Option<ReshardingStatus>), new: &TableStatus) -> Option<News> {
    let (before, now) = shards.zip(new.shards)?;
    if before != now {
        return Some((EventType::Normal, "Resharded".into(), format!("moved from {before} to {now} shards")));
    }
    let (old, ReshardingStatus { to, phase, .. }) = resharding.zip(new.resharding.as_ref())?;
    let message = format!("moving from {now} to {to} shards: {phase}");
    (old.phase != *phase).then(|| (EventType::Normal, format!("{:?}", Reason::Resharding), message))
}

fn checkpointed(builder: &Conditions, all: Option<&[Checkpoint]>) -> Condition {
    let make = |holds, reason, message: &str| builder.make(CHECKPOINTED, holds, reason, message);
    let known = builder.previous.iter().find(|old| old.type_ == CHECKPOINTED);
    if let (None, Some(known)) = (all, known) {
        return Condition { observed_generation: builder.generation, ..known.clone() };
    }
    let all = all.unwrap_or_default();
    match (checkpoint::trouble(all), checkpoint::select(all, LATEST)) {
        (Some(trouble), _) => make(Some(false), "CheckpointFailing", trouble),
        (None, Ok(latest)) => {
            make(Some(true), "CheckpointComplete", &format!("checkpoint {} is complete", latest.id))
        }
        (None, Err(_)) => make(None, "NoCheckpoint", "no checkpoint is complete yet"),
    }
}

/// Each reason is announced once: one that makes `Ready` false also shows in another condition.
fn severity(condition: &Condition) -> Option<EventType> {
    match (condition.type_.as_str(), condition.status.as_str()) {
        (DEGRADED, "True") | (CHECKPOINTED, "False") => Some(EventType::Warning),
        (_, "True") => Some(EventType::Normal),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::table::tests::resource;

    fn checkpoint(id: &str, state: &str, error: Value) -> Checkpoint {
        let created = "2030-01-01T00:00:00.123Z";
        from_value(json!({"id": id, "state": state, "createdAt": created, "local": true, "step": u64::MAX, "error": error})).unwrap()
    }

    fn healthy() -> Findings {
        let complete = checkpoint("20300101-000000-123", "complete", Value::Null);
        Findings { checkpoints: Some(vec![complete]), ready_shards: 1, is_whole: true, ..Default::default() }
    }

    /// Of a table that was healthy, gives the new status and the events.
    fn after(findings: Findings) -> (TableStatus, Vec<String>) {
        let mut table = resource(json!({"dimension": 8}));
        table.status = from_value(json!(next(&table, healthy(), Timestamp::UNIX_EPOCH).0)).unwrap();
        let (status, news) = next(&table, findings, Timestamp::now());
        (status, news.iter().map(|(severity, reason, _)| format!("{severity:?} {reason}")).collect())
    }

    fn statuses(status: &TableStatus) -> Vec<&str> {
        status.conditions.iter().map(|condition| condition.status.as_str()).collect()
    }

    #[test]
    fn the_same_findings_later_change_nothing() {
        let first = next(&resource(json!({"dimension": 8})), healthy(), Timestamp::UNIX_EPOCH).0;
        assert_eq!(statuses(&first), ["True", "False", "False", "True"]);
        assert_eq!(after(healthy()), (first, vec![]));
    }

    #[test]
    fn a_table_that_stops_answering_keeps_what_is_known_of_its_checkpoints() {
        let (status, events) =
            after(Findings { not_ready: Some(Reason::ShardFailed.because("no disk")), ..Default::default() });
        assert_eq!(statuses(&status), ["False", "False", "True", "True"]);
        assert_eq!(events, ["Warning ShardFailed"]);
        assert!(status.created);
        assert_eq!(
            json!(status.last_checkpoint),
            json!({"id": "20300101-000000-123", "createdAt": "2030-01-01T00:00:00Z"})
        );
    }

    #[test]
    fn remarks_and_failed_checkpoints_leave_a_table_ready() {
        let remarks = vec![Reason::VolumeGrowing.because("0"), Reason::VolumeCannotGrow.because("1")];
        let mut findings = Findings { remarks, ..healthy() };
        findings.checkpoints.as_mut().unwrap().push(checkpoint(
            "20300101-000100-000",
            "failed",
            json!("no bucket"),
        ));
        let (status, events) = after(findings);
        assert_eq!(statuses(&status), ["True", "True", "True", "False"]);
        assert_eq!(events, ["Normal VolumeGrowing", "Warning VolumeCannotGrow", "Warning CheckpointFailing"]);
    }
}
