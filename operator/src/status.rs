//! Turns what a reconcile found into the resource's status.

use embank_api::checkpoint::{self, Checkpoint, LATEST};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;

use crate::readiness::NotReady;
use crate::resource::{EmbeddingTable, LastCheckpoint, Status};

const READY: &str = "Ready";
/// A refusal by the API server may quote a whole object.
const MAX_MESSAGE_CHARS: usize = 1000;

pub struct Findings {
    pub readiness: Result<(), NotReady>,
    /// Absent when the table couldn't be asked.
    pub checkpoints: Option<Vec<Checkpoint>>,
}

/// Equal to the resource's present status when nothing has happened, so that no write is needed.
pub fn next(resource: &EmbeddingTable, findings: Findings, now: Timestamp) -> Status {
    let previous = resource.status.clone().unwrap_or_default();
    let (status, reason, message) = match findings.readiness {
        Ok(()) => ("True", "Serving".into(), "every shard is serving".into()),
        Err(NotReady { reason, message }) => {
            ("False", format!("{reason:?}"), message.chars().take(MAX_MESSAGE_CHARS).collect())
        }
    };
    let unchanged = previous.conditions.into_iter().find(|old| old.type_ == READY && old.status == status);
    let ready = Condition {
        type_: READY.into(),
        status: status.into(),
        reason,
        message,
        observed_generation: resource.metadata.generation,
        last_transition_time: unchanged.map_or(time(now.as_second()), |old| old.last_transition_time),
    };
    Status {
        observed_generation: resource.metadata.generation,
        created: previous.created || status == "True",
        conditions: vec![ready],
        last_checkpoint: match findings.checkpoints {
            Some(all) => checkpoint::select(&all, LATEST).ok().map(summary),
            None => previous.last_checkpoint,
        },
    }
}

fn summary(checkpoint: &Checkpoint) -> LastCheckpoint {
    // Kubernetes has no unsigned integers, and would refuse the whole status over one.
    let signed = |number: Option<u64>| number?.try_into().ok();
    LastCheckpoint {
        id: checkpoint.id.to_string(),
        created_at: time(checkpoint.created_at.as_second()),
        name: checkpoint.name.clone(),
        step: signed(checkpoint.step),
        rows: signed(checkpoint.rows),
        url: checkpoint.url.clone(),
    }
}

/// Kubernetes keeps whole seconds, and a finer time would never equal the stored one.
fn time(unix_second: i64) -> Time {
    Time(Timestamp::from_second(unix_second).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::readiness::Reason;
    use crate::table::tests::resource;

    fn checkpoints() -> Vec<Checkpoint> {
        let checkpoint = |id, state| json!({"id": id, "state": state, "createdAt": "2030-01-01T00:00:00.123Z", "local": true, "step": u64::MAX});
        let all = [checkpoint("20300101-000000-123", "complete"), checkpoint("20300101-000100-000", "local")];
        from_value(json!(all)).unwrap()
    }

    fn ready_table() -> EmbeddingTable {
        let mut table = resource(json!({"dimension": 8}));
        let findings = Findings { readiness: Ok(()), checkpoints: Some(checkpoints()) };
        table.status = from_value(json!(next(&table, findings, Timestamp::UNIX_EPOCH))).unwrap();
        table
    }

    #[test]
    fn the_same_findings_later_change_nothing() {
        let table = ready_table();
        let findings = Findings { readiness: Ok(()), checkpoints: Some(checkpoints()) };
        assert_eq!(Some(next(&table, findings, Timestamp::now())), table.status);
    }

    #[test]
    fn a_table_that_stops_answering_keeps_its_last_complete_checkpoint() {
        let findings = Findings { readiness: Err(Reason::ShardFailed.because("no disk")), checkpoints: None };
        let status = next(&ready_table(), findings, "2031-01-01T00:00:00Z".parse().unwrap());
        let ready = json!({
            "type": "Ready",
            "status": "False",
            "reason": "ShardFailed",
            "message": "no disk",
            "observedGeneration": 3,
            "lastTransitionTime": "2031-01-01T00:00:00Z",
        });
        let last = json!({"id": "20300101-000000-123", "createdAt": "2030-01-01T00:00:00Z"});
        assert_eq!(
            json!(status),
            json!({"observedGeneration": 3, "conditions": [ready], "created": true, "lastCheckpoint": last})
        );
    }
}
