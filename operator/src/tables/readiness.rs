//! Whether a table is ready and, if not, the one sentence that says why.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, PersistentVolumeClaim, Pod, PodCondition};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use crate::objects::GPU;
use crate::problem::{Problem, Reason};
use crate::table::{PodSet, Table};

/// Every new claim is unbound for a while, and that is no fault.
const BINDING_SECONDS: i64 = 30;
/// A StatefulSet makes a pod at once, unless that is refused.
const LONGEST_ABSENCE: Duration = Duration::from_secs(30);
/// For pulling the image and attaching the volumes.
const CREATING_SECONDS: i64 = 600;

/// Judges by the pods themselves, since a StatefulSet's counts lag behind them.
pub fn assess(
    set: &StatefulSet,
    pods: &[Option<Arc<Pod>>],
    absent_for: Duration,
    claim: impl Fn(&str) -> Option<Arc<PersistentVolumeClaim>>,
    now: Timestamp,
) -> Result<(), Problem> {
    let named = PodSet::of(set);
    let problems = (0..).zip(pods).filter_map(|(index, pod)| {
        let (reason, state) = match pod {
            Some(pod) => assess_pod(pod, wanted_revision(set), &claim, now)?,
            None => (
                if absent_for < LONGEST_ABSENCE { Reason::Starting } else { Reason::CannotStart },
                format!("doesn't exist; if that lasts, see the events of StatefulSet {}", named.name),
            ),
        };
        let serves = pod.as_deref().is_some_and(is_ready);
        Some((serves, reason.because(format!("pod {} {state}", named.pod_name(index)))))
    });
    // A fault, or else a shard that is away, explains why the other pods wait.
    if let Some((_, worst)) = problems.min_by_key(|(serves, problem)| (!problem.reason.is_fault(), *serves)) {
        return Err(worst);
    }
    if !is_in_service(set, pods) {
        return Err(Reason::Starting.because("the pods are ready, and are being added to the Service"));
    }
    Ok(())
}

fn is_in_service(set: &StatefulSet, pods: &[Option<Arc<Pod>>]) -> bool {
    set.status.as_ref().and_then(|status| status.available_replicas).unwrap_or(0) as usize >= pods.len()
}

/// How many shards have a pod that is ready.
pub fn ready_shards(table: &Table, set: &PodSet, pods: &[Option<Arc<Pod>>]) -> u32 {
    let copies = if table.follows { pods.len() } else { 1 };
    let has_ready_pod = |shard: &u32| {
        let replicas = pods.iter().skip(*shard as usize).step_by(set.shards as usize).take(copies);
        replicas.flatten().any(|pod| is_ready(pod))
    };
    (0..set.shards).filter(has_ready_pod).count() as u32
}

fn assess_pod(
    pod: &Pod,
    revision: Option<&String>,
    claim: impl Fn(&str) -> Option<Arc<PersistentVolumeClaim>>,
    now: Timestamp,
) -> Option<(Reason, String)> {
    if pod.metadata.deletion_timestamp.is_some() {
        return Some((Reason::Updating, "is stopping".into()));
    }
    if revision.is_none() || revision_of(pod) != revision {
        return Some((Reason::Updating, "doesn't have the current spec yet".into()));
    }
    if is_ready(pod) {
        return None;
    }
    let trouble = unplaced(pod).or_else(|| unbound(pod, claim, now)).or_else(|| not_running(pod));
    trouble.or_else(|| uncreated(pod, now)).or(Some((Reason::Starting, "hasn't opened its shard yet".into())))
}

fn unplaced(pod: &Pod) -> Option<(Reason, String)> {
    let refusal = condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False")?;
    let why = refusal.message.as_deref()?.split(" preemption:").next()?;
    // The claims themselves tell more.
    if ["PersistentVolumeClaim", "persistentvolumeclaim"].iter().any(|claim| why.contains(claim)) {
        return None;
    }
    let reason = if why.contains(GPU) { Reason::NoGpu } else { Reason::Unschedulable };
    Some((reason, format!("can't be scheduled: {why}")))
}

fn unbound(
    pod: &Pod,
    claim: impl Fn(&str) -> Option<Arc<PersistentVolumeClaim>>,
    now: Timestamp,
) -> Option<(Reason, String)> {
    let names = pod.spec.as_ref()?.volumes.iter().flatten().filter_map(|volume| {
        match &volume.persistent_volume_claim {
            Some(source) => Some(source.claim_name.clone()),
            None => volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name_any(), volume.name)),
        }
    });
    let is_bound = |claim: &PersistentVolumeClaim| {
        claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"))
    };
    let claim = names.filter_map(|name| claim(&name)).find(|claim| !is_bound(claim))?;
    let age = now.duration_since(claim.creation_timestamp()?.0).as_secs();
    let class = claim.spec.as_ref()?.storage_class_name.as_ref();
    let class = class.map_or("no storage class".into(), |class| format!("storage class {class}"));
    let reason = if age < BINDING_SECONDS { Reason::Starting } else { Reason::VolumeUnbound };
    Some((reason, format!("waits for a volume for claim {}, with {class}", claim.name_any())))
}

/// The kubelet tells of a volume that won't attach or mount only in events.
fn uncreated(pod: &Pod, now: Timestamp) -> Option<(Reason, String)> {
    let containers = pod.status.as_ref()?.container_statuses.as_ref()?;
    let waits = containers.iter().all(|container| container.container_id.is_none());
    let scheduled = condition(pod, "PodScheduled")?.last_transition_time.as_ref()?;
    let is_late = now.duration_since(scheduled.0).as_secs() > CREATING_SECONDS;
    (waits && is_late).then(|| (Reason::CannotStart, "still has no container; see its events".into()))
}

fn not_running(pod: &Pod) -> Option<(Reason, String)> {
    let containers = pod.status.as_ref()?.container_statuses.as_ref()?;
    containers.iter().filter(|container| !container.ready).find_map(|container| {
        let state = container.state.as_ref()?;
        let waiting =
            state.waiting.as_ref().filter(|waiting| waiting.reason.as_deref() != Some("CrashLoopBackOff"));
        if let Some(why) = waiting.and_then(|waiting| waiting.message.as_deref()) {
            return Some((Reason::CannotStart, format!("can't start: {why}")));
        }
        // The last exit stands while the next try runs, or a crash loop would change reason at each.
        let exit =
            state.terminated.as_ref().or_else(|| container.last_state.as_ref()?.terminated.as_ref())?;
        let why = last_words(exit).or(exit.reason.clone()).unwrap_or_default();
        let reason =
            if why.contains("spec.restoreFrom") { Reason::RestoreFailed } else { Reason::ShardFailed };
        Some((reason, format!("exited with code {}: {why}", exit.exit_code)))
    })
}

/// A node names its failure in its last line. One that was killed has said nothing.
fn last_words(exit: &ContainerStateTerminated) -> Option<String> {
    let line = exit.message.as_deref().filter(|_| exit.exit_code < 128)?.trim_end().lines().last()?;
    let logged: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
    Some(logged["message"].as_str().unwrap_or(line).into())
}

/// Pods that have an old spec and serve nothing. A StatefulSet replaces them only after the higher
/// ones are ready, which may be never: in a restore, those wait for shard 0.
pub fn stranded<'a>(set: &StatefulSet, pods: &'a [Option<Arc<Pod>>]) -> Vec<&'a Pod> {
    outdated(set, pods).filter(|pod| !is_ready(pod) && pod.metadata.deletion_timestamp.is_none()).collect()
}

/// The pod to replace next, in a set that doesn't roll by itself. There is none while any is away.
pub fn next_to_roll<'a>(set: &StatefulSet, pods: &'a [Option<Arc<Pod>>]) -> Option<&'a Pod> {
    let is_whole = pods.iter().all(|pod| pod.as_deref().is_some_and(is_ready)) && is_in_service(set, pods);
    outdated(set, pods).last().filter(|_| is_whole)
}

fn outdated<'a>(set: &StatefulSet, pods: &'a [Option<Arc<Pod>>]) -> impl Iterator<Item = &'a Pod> {
    let wanted = wanted_revision(set);
    pods.iter().filter_map(Option::as_deref).filter(move |pod| wanted.is_some() && revision_of(pod) != wanted)
}

/// Unknown until the StatefulSet's controller has seen its latest spec.
fn wanted_revision(set: &StatefulSet) -> Option<&String> {
    let status = set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation);
    status?.update_revision.as_ref()
}

fn revision_of(pod: &Pod) -> Option<&String> {
    pod.labels().get("controller-revision-hash")
}

/// A pod that is stopping keeps its condition until a probe fails.
pub fn is_ready(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// Whether its node may answer, ready or not.
pub fn is_running(pod: &Pod) -> bool {
    let mut containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && containers.any(|container| container.state.as_ref().is_some_and(|state| state.running.is_some()))
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::table::tests::{serving, table};

    fn pod(revision: &str, status: Value) -> Option<Arc<Pod>> {
        let metadata = json!({"name": "movies-1", "labels": {"controller-revision-hash": revision}});
        let spec = json!({"containers": [], "volumes": [{"name": "ssd", "ephemeral": {}}]});
        Some(Arc::new(from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()))
    }

    fn ready() -> Value {
        json!({"conditions": [{"type": "Ready", "status": "True"}]})
    }

    fn set_at(observed_generation: i64, available: i32) -> StatefulSet {
        let status = json!({"observedGeneration": observed_generation, "updateRevision": "new", "availableReplicas": available});
        from_value(json!({"metadata": {"name": "movies", "generation": 2}, "status": status})).unwrap()
    }

    fn problem(set: StatefulSet, pods: &[Option<Arc<Pod>>]) -> Option<Problem> {
        assess(&set, pods, Duration::ZERO, |_| None, Timestamp::now()).err()
    }

    #[test]
    fn only_a_pod_that_is_both_outdated_and_unready_is_stranded() {
        let pods = [pod("old", json!({})), pod("old", ready()), pod("new", json!({}))];
        assert_eq!(stranded(&set_at(2, 1), &pods), [pods[0].as_deref().unwrap()]);
        assert!(stranded(&set_at(1, 1), &pods).is_empty());
    }

    #[test]
    fn a_roll_takes_no_pod_while_another_is_away() {
        let next = |available, lowest| {
            let pods = [lowest, pod("old", ready()), pod("new", ready())];
            next_to_roll(&set_at(2, available), &pods)
                .map(|next| std::ptr::eq(next, pods[1].as_deref().unwrap()))
        };
        assert_eq!(next(3, pod("old", ready())), Some(true));
        assert_eq!([next(2, pod("old", ready())), next(3, pod("old", json!({}))), next(3, None)], [None; 3]);
    }

    #[test]
    fn a_replica_stands_in_for_its_shard_but_a_spare_does_not() {
        let (set, pods) =
            (PodSet { name: "movies".into(), shards: 2, pods: 4 }, [None, None, pod("new", ready()), None]);
        assert_eq!(ready_shards(&serving(json!({})), &set, &pods), 1);
        assert_eq!(ready_shards(&table(json!({"dimension": 8})), &set, &pods), 0);
    }

    #[test]
    fn ready_takes_every_pod_on_the_current_spec_and_in_the_service() {
        let reason = |set, first| problem(set, &[first, pod("new", ready())]).map(|problem| problem.reason);
        assert_eq!(reason(set_at(2, 2), pod("new", ready())), None);
        assert_eq!(reason(set_at(1, 2), pod("new", ready())), Some(Reason::Updating));
        assert_eq!(reason(set_at(2, 1), pod("new", ready())), Some(Reason::Starting));
        assert_eq!(reason(set_at(2, 2), pod("old", ready())), Some(Reason::Updating));
        assert_eq!(reason(set_at(2, 2), None), Some(Reason::Starting));
    }

    #[test]
    fn a_pod_that_a_roll_cannot_make_is_named() {
        let pods = [pod("old", ready()), None];
        let found = assess(&set_at(2, 1), &pods, LONGEST_ABSENCE, |_| None, Timestamp::now());
        assert_eq!(found.unwrap_err().reason, Reason::CannotStart);
        assert!(problem(set_at(2, 1), &pods).unwrap().message.starts_with("pod movies-1 doesn't exist"));
    }

    #[test]
    fn a_claim_is_a_fault_only_once_it_has_had_time() {
        let claim = |name: &str| {
            let metadata = json!({"name": name, "creationTimestamp": "1970-01-01T00:00:00Z"});
            Some(Arc::new(
                from_value(json!({"metadata": metadata, "spec": {"storageClassName": "nvme"}})).unwrap(),
            ))
        };
        let after = |seconds| {
            unbound(&pod("new", json!({})).unwrap(), claim, Timestamp::from_second(seconds).unwrap()).unwrap()
        };
        assert_eq!(after(5).0, Reason::Starting);
        assert_eq!(
            after(60),
            (
                Reason::VolumeUnbound,
                "waits for a volume for claim movies-1-ssd, with storage class nvme".into()
            )
        );
    }

    #[test]
    fn a_stuck_rollout_names_the_fault_and_not_the_pod_that_waits() {
        let why = |status| problem(set_at(2, 1), &[pod("old", ready()), pod("new", status)]).unwrap();
        let message = "Insufficient nvidia.com/gpu. preemption: no victims.";
        assert_eq!(
            why(json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]})),
            Reason::NoGpu.because("pod movies-1 can't be scheduled: Insufficient nvidia.com/gpu.")
        );

        let waiting = |reason, message, exit| {
            let state = json!({"waiting": {"reason": reason, "message": message}});
            why(json!({"containerStatuses": [{"state": state, "lastState": {"terminated": exit}}]}))
        };
        assert_eq!(
            waiting("ErrImagePull", "not found", Value::Null),
            Reason::CannotStart.because("pod movies-1 can't start: not found")
        );
        let log = "opening\n{\"message\": \"spec.restoreFrom: gone\"}\n";
        assert_eq!(
            waiting("CrashLoopBackOff", "back-off", json!({"exitCode": 1, "message": log})),
            Reason::RestoreFailed.because("pod movies-1 exited with code 1: spec.restoreFrom: gone")
        );
        let killed = json!({"exitCode": 137, "reason": "OOMKilled", "message": "serving\n"});
        assert_eq!(
            waiting("CrashLoopBackOff", "back-off", killed),
            Reason::ShardFailed.because("pod movies-1 exited with code 137: OOMKilled")
        );
    }
}
