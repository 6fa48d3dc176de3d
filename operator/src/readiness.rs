//! Whether a table is ready and, if not, the one sentence that says why.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::ResourceExt;

use crate::table::Table;

/// The `reason` of a `Ready` condition that is false.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidSpec,
    NameTaken,
    ApiError,
    Unschedulable,
    CannotStart,
    ShardFailed,
    Updating,
    Starting,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> NotReady {
        NotReady { reason: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NotReady {
    pub reason: Reason,
    pub message: String,
}

impl From<embank_api::Error> for NotReady {
    fn from(error: embank_api::Error) -> Self {
        Reason::InvalidSpec.because(error.message)
    }
}

impl From<kube::Error> for NotReady {
    fn from(error: kube::Error) -> Self {
        Reason::ApiError.because(match error {
            kube::Error::Api(refusal) => refusal.message,
            other => other.to_string(),
        })
    }
}

/// Judges by the pods themselves, since a StatefulSet's counts lag behind them.
pub fn assess(table: &Table, set: &StatefulSet, pods: &[Pod]) -> Result<(), NotReady> {
    let revision = wanted_revision(set);
    let problems = (0..table.spec.shards).filter_map(|shard| {
        let name = table.pod_name(shard);
        match pods.iter().find(|pod| pod.metadata.name.as_ref() == Some(&name)) {
            Some(pod) => assess_pod(pod, revision).err(),
            None => Some(Reason::Starting.because(format!(
                "pod {name} doesn't exist yet; if that lasts, see the events of StatefulSet {}",
                table.name()
            ))),
        }
    });
    // A fault explains why other pods wait, so it comes first.
    let worst = problems.min_by_key(|problem| match problem.reason {
        Reason::Updating => 2,
        Reason::Starting => 1,
        _ => 0,
    });
    worst.map_or(Ok(()), Err)?;
    let settled = set.status.as_ref().and_then(|status| status.available_replicas).unwrap_or(0);
    if settled < table.spec.shards.cast_signed() {
        return Err(Reason::Starting.because("the pods are ready, and are being added to the Service"));
    }
    Ok(())
}

fn assess_pod(pod: &Pod, revision: Option<&String>) -> Result<(), NotReady> {
    let name = pod.name_any();
    let not_ready = |reason: Reason, state: &str| Err(reason.because(format!("pod {name} {state}")));
    if pod.metadata.deletion_timestamp.is_some() {
        return not_ready(Reason::Updating, "is stopping");
    }
    if revision.is_none() || revision_of(pod) != revision {
        return not_ready(Reason::Updating, "doesn't have the current spec yet");
    }
    if is_ready(pod) {
        return Ok(());
    }
    if let Some(refusal) = condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False") {
        let why = refusal.message.as_deref().unwrap_or_default();
        return not_ready(Reason::Unschedulable, &format!("can't be scheduled: {why}"));
    }
    for container in pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten()) {
        let Some(state) = container.state.as_ref().filter(|state| state.running.is_none()) else { continue };
        let waiting =
            state.waiting.as_ref().filter(|waiting| waiting.reason.as_deref() != Some("CrashLoopBackOff"));
        if let Some(why) = waiting.and_then(|waiting| waiting.message.as_deref()) {
            return not_ready(Reason::CannotStart, &format!("can't start: {why}"));
        }
        let earlier = container.last_state.as_ref().and_then(|state| state.terminated.as_ref());
        if let Some(exit) = state.terminated.as_ref().or(earlier) {
            // A node names its failure in its last line. One that was killed has said nothing.
            let last_line = exit.message.as_deref().filter(|_| exit.exit_code < 128);
            let last_line = last_line.and_then(|log| log.trim_end().lines().last());
            let why = last_line.or(exit.reason.as_deref()).unwrap_or_default();
            return not_ready(Reason::ShardFailed, &format!("exited with code {}: {why}", exit.exit_code));
        }
    }
    not_ready(Reason::Starting, "hasn't opened its shard yet")
}

/// Pods that have an old spec and serve nothing. A StatefulSet replaces them only after the higher
/// ones are ready, which may be never: in a restore, those wait for shard 0.
pub fn stranded<'a>(set: &StatefulSet, pods: &'a [Pod]) -> Vec<&'a Pod> {
    let Some(revision) = wanted_revision(set) else { return Vec::new() };
    let outdated = pods.iter().filter(|pod| revision_of(pod) != Some(revision));
    outdated.filter(|pod| !is_ready(pod) && pod.metadata.deletion_timestamp.is_none()).collect()
}

/// Unknown until the StatefulSet's controller has seen its latest spec.
fn wanted_revision(set: &StatefulSet) -> Option<&String> {
    let status = set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation);
    status?.update_revision.as_ref()
}

fn revision_of(pod: &Pod) -> Option<&String> {
    pod.labels().get("controller-revision-hash")
}

fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::table::tests::table;

    fn pod(shard: u32, revision: &str, status: Value) -> Pod {
        let labels = json!({"controller-revision-hash": revision});
        from_value(
            json!({"metadata": {"name": format!("movies-{shard}"), "labels": labels}, "status": status}),
        )
        .unwrap()
    }

    fn ready() -> Value {
        json!({"conditions": [{"type": "Ready", "status": "True"}]})
    }

    fn set_at(observed_generation: i64) -> StatefulSet {
        let status = json!({"observedGeneration": observed_generation, "updateRevision": "new", "availableReplicas": 2});
        from_value(json!({"metadata": {"generation": 2}, "status": status})).unwrap()
    }

    fn assess_at(observed_generation: i64, pods: &[Pod]) -> Result<(), NotReady> {
        assess(&table(json!({"dimension": 8, "shards": 2})), &set_at(observed_generation), pods)
    }

    #[test]
    fn only_a_pod_that_is_both_outdated_and_unready_is_stranded() {
        let pods = [pod(0, "old", json!({})), pod(1, "old", ready()), pod(2, "new", json!({}))];
        assert_eq!(stranded(&set_at(2), &pods), [&pods[0]]);
        assert!(stranded(&set_at(1), &pods).is_empty());
    }

    #[test]
    fn ready_takes_every_pod_on_the_current_spec() {
        let mut pods = [pod(0, "new", ready()), pod(1, "new", ready())];
        assert_eq!(assess_at(2, &pods), Ok(()));
        assert_eq!(assess_at(1, &pods).unwrap_err().reason, Reason::Updating);
        assert_eq!(assess_at(2, &pods[..1]).unwrap_err().reason, Reason::Starting);

        pods[0].metadata.deletion_timestamp = from_value(json!("2030-01-01T00:00:00Z")).unwrap();
        assert_eq!(assess_at(2, &pods).unwrap_err().message, "pod movies-0 is stopping");
        pods[0] = pod(0, "old", ready());
        assert_eq!(assess_at(2, &pods).unwrap_err().reason, Reason::Updating);
    }

    #[test]
    fn pods_that_have_only_just_become_ready_are_not_enough() {
        let mut set = set_at(2);
        set.status.as_mut().unwrap().available_replicas = Some(0);
        let outcome = assess(&table(json!({"dimension": 8})), &set, &[pod(0, "new", ready())]);
        assert_eq!(outcome.unwrap_err().reason, Reason::Starting);
    }

    #[test]
    fn a_stuck_rollout_names_the_fault_and_not_the_pod_that_waits() {
        let why = |status| assess_at(2, &[pod(0, "old", ready()), pod(1, "new", status)]).unwrap_err();
        let no_gpu =
            json!({"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu."});
        assert_eq!(
            why(json!({"conditions": [no_gpu]})),
            Reason::Unschedulable.because("pod movies-1 can't be scheduled: Insufficient nvidia.com/gpu.")
        );

        let waiting = |reason, message, exit| {
            let state = json!({"waiting": {"reason": reason, "message": message}});
            why(json!({"containerStatuses": [{"state": state, "lastState": {"terminated": exit}}]}))
        };
        assert_eq!(
            waiting("CreateContainerConfigError", "secret not found", Value::Null),
            Reason::CannotStart.because("pod movies-1 can't start: secret not found")
        );
        assert_eq!(
            waiting("CrashLoopBackOff", "back-off", json!({"exitCode": 1, "message": "opening\nno GPU\n"})),
            Reason::ShardFailed.because("pod movies-1 exited with code 1: no GPU")
        );
        let killed = json!({"exitCode": 137, "reason": "OOMKilled", "message": "serving\n"});
        assert_eq!(
            waiting("CrashLoopBackOff", "back-off", killed).message,
            "pod movies-1 exited with code 137: OOMKilled"
        );
    }
}
