//! Which version a serving table's pods serve, and whether that is the one that the spec asks for.

use embank_api::checkpoint::LATEST;
use embank_api::follow::{FollowStatus, ReplicaStatus};
use embank_api::spec::RestoreFrom;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Children, Findings, TableNode, readiness};
use crate::crd::EmbeddingTable;
use crate::problem::{Problem, Reason};
use crate::table::PodSet;

const PIN_ANNOTATION: &str = "embank.dev/checkpoint";

/// What a node said of all those in its set.
#[derive(Clone, PartialEq)]
struct Report {
    set: String,
    status: Option<FollowStatus>,
}

/// The pin is a file of the ConfigMap. The kubelet would take a minute to see it change, but looks at
/// once when the pod does.
pub async fn hasten_pin(children: &Children<'_>, set: &PodSet, source: &RestoreFrom) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {PIN_ANNOTATION: source.checkpoint}}}));
    for pod in children.pods(set).iter().flatten() {
        if pod.annotations().get(PIN_ANNOTATION).map_or(LATEST, String::as_str) != source.checkpoint {
            let pods = children.cluster.api::<Pod>(children.namespace());
            pods.patch(&pod.name_any(), &PatchParams::default(), &patch).await?;
        }
    }
    Ok(())
}

/// Gives what the set's nodes last said, and asks again. A node answers before it is ready.
pub async fn inquire(
    resource: &EmbeddingTable,
    children: &Children<'_>,
    set: &PodSet,
) -> Option<FollowStatus> {
    let (errands, pods) = (&children.cluster.errands, children.pods(set));
    let running = pods.iter().flatten().filter(|pod| readiness::is_running(pod));
    let pod = running.min_by_key(|pod| !readiness::is_ready(pod))?;
    let (node, name) = (TableNode::connect(children, &pod.name_any()).await, set.name.clone());
    let inquiry = async move {
        Report { set: name, status: async { node?.status().await }.await.ok().and_then(|it| it.follow) }
    };
    errands.latest(resource, inquiry).filter(|report| report.set == set.name)?.status
}

/// `pods` is what stands in the way of the pods. Without a `report`, the status says what is known.
pub fn assess(
    source: &RestoreFrom,
    report: Option<FollowStatus>,
    pods: Result<(), Problem>,
    findings: &mut Findings,
) -> Result<(), Problem> {
    let pin = &source.checkpoint;
    let has_arrived = |replica: &ReplicaStatus| {
        let serves_target = replica.target.as_ref().is_some_and(|target| replica.serves(&target.id));
        replica.pin.as_ref() == Some(pin) && (pin == LATEST || serves_target && replica.error.is_none())
    };
    let (mut trouble, mut loading) = (None, None);
    if let Some(report) = &report {
        let answers = || report.replicas.iter().filter(|replica| replica.reachable);
        if report.replicas.iter().all(has_arrived) {
            findings.following = Some(pin.clone());
        } else if answers().any(|replica| replica.pin.as_ref() != Some(pin)) {
            findings.following = None;
        }
        // Trouble with an earlier pin says nothing of this one.
        let is_current = answers().all(|replica| replica.pin.as_ref() == Some(pin));
        trouble = report.error.as_ref().filter(|_| is_current).map(|why| Reason::CannotFollow.because(why));
        loading = report.loading.as_ref().map(|version| format!("; loading checkpoint {}", version.id));
        findings.is_changing = trouble.is_none() && (loading.is_some() || report.version.is_none());
        findings.version = report.version.as_ref().map(Into::into).or(findings.version.take());
    }
    let waiting = match pods {
        Err(problem) if problem.reason.is_fault() => return Err(problem),
        Err(problem) => problem,
        Ok(()) if findings.following.as_ref() == Some(pin) => {
            findings.remarks.extend(trouble);
            return Ok(());
        }
        Ok(()) => Reason::Switching.because(format!("not every pod serves checkpoint {pin} yet")),
    };
    let detailed = || waiting.reason.because(format!("{}{}", waiting.message, loading.unwrap_or_default()));
    Err(trouble.unwrap_or_else(detailed))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;
    use crate::table::tests::serving;

    const OLD: &str = "20300101-000000-000";
    const NEW: &str = "20300101-000100-000";

    fn replica(pin: &str, serving: &str, target: &str, error: Option<&str>) -> Value {
        let version = |id| json!({"id": id, "createdAt": "2030-01-01T00:00:00Z", "rows": 1});
        let (serving, target) = (version(serving), version(target));
        let mut replica = json!(ReplicaStatus { reachable: true, ready: true, ..Default::default() });
        for (field, value) in
            [("pin", json!(pin)), ("serving", serving), ("target", target), ("error", json!(error))]
        {
            replica[field] = value;
        }
        replica
    }

    /// Of a table that followed the latest, gives why it isn't ready and what else is amiss.
    fn judged(pin: &str, replicas: Option<Vec<Value>>) -> (Option<Reason>, Vec<Reason>) {
        let source = RestoreFrom { checkpoint: pin.into(), ..serving(json!({})).spec.follow.unwrap() };
        let report = replicas.map(|replicas| FollowStatus::of(from_value(replicas.into()).unwrap(), 1));
        let mut findings = Findings { following: Some(LATEST.into()), ..Default::default() };
        let problem = assess(&source, report, Ok(()), &mut findings).err();
        (problem.map(|it| it.reason), findings.remarks.iter().map(|it| it.reason).collect())
    }

    #[test]
    fn a_pinned_table_is_ready_once_every_replica_serves_the_pin() {
        let beside = |other| judged(OLD, Some(vec![replica(OLD, OLD, OLD, None), other])).0;
        assert_eq!(judged(OLD, None).0, Some(Reason::Switching));
        assert_eq!(beside(replica(LATEST, NEW, NEW, Some("down"))), Some(Reason::Switching));
        assert_eq!(beside(replica(OLD, NEW, OLD, None)), Some(Reason::Switching));
        assert_eq!(beside(replica(OLD, NEW, NEW, Some("no such"))), Some(Reason::CannotFollow));
        assert_eq!(beside(replica(OLD, OLD, OLD, None)), None);
    }

    #[test]
    fn a_table_that_follows_stays_ready_while_it_loads_or_its_source_is_away() {
        assert_eq!(judged(LATEST, None), (None, vec![]));
        assert_eq!(judged(LATEST, Some(vec![replica(LATEST, OLD, NEW, None)])), (None, vec![]));
        let away = replica(LATEST, OLD, OLD, Some("down"));
        assert_eq!(judged(LATEST, Some(vec![away])), (None, vec![Reason::CannotFollow]));
    }
}
