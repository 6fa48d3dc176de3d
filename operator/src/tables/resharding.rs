//! Brings a table that takes writes to `spec.shards`.
//!
//! Shard 0's node does the moving, and keeps the goal on its disk. The operator gives it pods, tells it
//! the count, and takes away the pods that it is done with. So the operator may die at any point.

use embank_api::Result;
use embank_api::reshard::ShardCount;
use embank_api::spec::ByteSize;
use k8s_openapi::api::apps::v1::StatefulSet;

use super::{Children, Findings, TableNode, readiness};
use crate::crd::{EmbeddingTable, ReshardingStatus, TableStatus};
use crate::problem::{Problem, Reason};
use crate::table::{PodSet, Table};

/// What shard 0 said, once it had been told of that generation's count if need be.
#[derive(Clone, PartialEq)]
struct Report {
    generation: Option<i64>,
    count: Result<ShardCount>,
}

/// What is known of a table's shards.
#[derive(Debug, PartialEq)]
pub struct Layout {
    /// The count in force.
    pub shards: u32,
    pub resharding: Option<ReshardingStatus>,
    /// Why the last attempt at a move failed, or why shard 0 refuses one.
    failure: Option<String>,
    /// Whether shard 0 has said, since the spec last changed, that only `spec.shards` nodes are needed.
    pub is_settled: bool,
}

impl Layout {
    pub fn of(resource: &EmbeddingTable, children: &Children) -> Self {
        Self::from_report(resource, children.table, children.cluster.errands.outcome(resource))
    }

    fn from_report(resource: &EmbeddingTable, table: &Table, report: Option<Report>) -> Self {
        let wanted = table.spec.shards;
        let is_fresh = report.as_ref().is_some_and(|it| it.generation == resource.metadata.generation);
        let mut layout = match report.map(|report| report.count) {
            Some(Ok(ShardCount { shards, resharding })) => Self {
                shards,
                is_settled: is_fresh && shards == wanted && resharding.is_none(),
                failure: resharding.as_ref().and_then(|it| it.error.clone()),
                resharding: resharding.as_ref().map(Into::into),
            },
            other => {
                let TableStatus { shards, resharding, .. } = resource.status.clone().unwrap_or_default();
                let refusal = other.and_then(Result::err).filter(|error| !error.code.is_retryable());
                let failure = refusal.map(|error| error.message);
                Self { shards: shards.unwrap_or(wanted), resharding, failure, is_settled: false }
            }
        };
        layout.failure.take_if(|_| !is_fresh);
        if layout.shards != wanted {
            layout.resharding.get_or_insert_with(|| ReshardingStatus::waiting(wanted));
        }
        layout
    }

    /// Until shard 0 says otherwise, any pod that exists may have become a shard unknown to the status.
    pub fn pod_set(&self, table: &Table, existing: Option<&StatefulSet>) -> PodSet {
        let target = self.resharding.as_ref().map_or(0, |resharding| resharding.to);
        let kept = existing.filter(|_| !self.is_settled).map_or(0, |set| PodSet::of(set).pods);
        let pods = self.shards.max(table.spec.shards).max(target).max(kept);
        PodSet { name: table.name(), shards: self.shards, pods }
    }

    /// `pods` is what stands in the way of the pods.
    pub fn assess(&self, pods: Result<(), Problem>) -> Result<(), Problem> {
        let Some(resharding) = &self.resharding else { return pods };
        let change = format!("from {} to {} shards", self.shards, resharding.to);
        let progress = match (pods, &self.failure) {
            (Err(problem), _) if problem.reason.is_fault() => return Err(problem),
            (Err(problem), _) => problem.message,
            (Ok(()), Some(why)) => {
                return Err(Reason::ReshardFailed.because(format!("can't move {change}: {why}")));
            }
            (Ok(()), None) => progress(resharding),
        };
        Err(Reason::Resharding.because(format!("moving {change}: {progress}")))
    }
}

fn progress(ReshardingStatus { phase, done_bytes, total_bytes, .. }: &ReshardingStatus) -> String {
    let size = |bytes: i64| ByteSize(bytes.unsigned_abs().next_multiple_of(1 << 20));
    match total_bytes {
        0 => phase.clone(),
        _ => format!("{phase}, {} of {}", size(*done_bytes), size(*total_bytes)),
    }
}

/// Asks shard 0 for its count, and corrects its goal. A move begins only when `may_begin`, since a pod
/// that is away or about to roll would make it fail. One that is under way is redirected at once.
pub async fn steer(
    resource: &EmbeddingTable,
    children: &Children<'_>,
    may_begin: bool,
    findings: &mut Findings,
) {
    let (table, generation) = (children.table, resource.metadata.generation);
    let first = table.first_pod_name();
    if !children.cached(&first).is_some_and(|pod| readiness::is_ready(&pod)) {
        return;
    }
    let (node, wanted) = (TableNode::connect(children, &first).await, table.spec.shards);
    let steering = async move {
        let node = node?;
        let count = node.shard_count().await?;
        let is_off_course = match &count.resharding {
            Some(resharding) => resharding.to != wanted,
            None => count.shards != wanted && may_begin,
        };
        if is_off_course { node.set_shard_count(wanted).await } else { Ok(count) }
    };
    children.cluster.errands.start(resource, async move { Report { generation, count: steering.await } });
    findings.is_changing = findings.resharding.is_some();
}

#[cfg(test)]
mod tests {
    use embank_api::Code;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::table::tests::resource;

    const FRESH: i64 = 3;

    fn layout(wanted: u32, status: Value, report: Option<(i64, Result<Value>)>) -> (Layout, Table) {
        let mut resource = resource(json!({"dimension": 8, "shards": wanted}));
        resource.status = from_value(status).unwrap();
        let report = report.map(|(generation, count)| Report {
            generation: Some(generation),
            count: count.map(|count| from_value(count).unwrap()),
        });
        let table = Table::check(&resource).unwrap();
        (Layout::from_report(&resource, &table, report), table)
    }

    #[test]
    fn pods_go_only_once_shard_0_has_answered_for_the_present_spec() {
        let three = from_value(json!({"spec": {"replicas": 3, "selector": {}, "template": {}}})).unwrap();
        let pods = |report| {
            let (layout, table) = layout(2, json!({"shards": 2}), report);
            layout.pod_set(&table, Some(&three)).pods
        };
        let settled = json!({"shards": 2});
        assert_eq!(pods(None), 3);
        assert_eq!(pods(Some((FRESH - 1, Ok(settled.clone())))), 3);
        assert_eq!(pods(Some((FRESH, Err(Code::Unavailable.error("away"))))), 3);
        assert_eq!(pods(Some((FRESH, Ok(json!({"shards": 4}))))), 4);
        assert_eq!(pods(Some((FRESH, Ok(settled)))), 2);
    }

    #[test]
    fn a_move_tells_its_progress_or_why_it_fails() {
        let told = |report, pods| layout(3, json!({"shards": 2}), report).0.assess(pods).unwrap_err();
        let moving = |error: Option<&str>| {
            let resharding = json!({"to": 3, "phase": "copying", "doneBytes": 1 << 20, "totalBytes": 1 << 30, "error": error});
            Some((FRESH, Ok(json!({"shards": 2, "resharding": resharding}))))
        };
        let progress = |text: &str| Reason::Resharding.because(format!("moving from 2 to 3 shards: {text}"));
        assert_eq!(told(None, Ok(())), progress("waiting"));
        assert_eq!(told(moving(None), Ok(())), progress("copying, 1Mi of 1Gi"));
        assert_eq!(told(moving(Some("away")), Err(Reason::Starting.because("pod 2"))), progress("pod 2"));
        assert_eq!(told(None, Err(Reason::NoGpu.because("pod 2"))).reason, Reason::NoGpu);

        let failure = Reason::ReshardFailed.because("can't move from 2 to 3 shards: no bucket");
        assert_eq!(told(moving(Some("no bucket")), Ok(())), failure);
        assert_eq!(told(Some((FRESH, Err(Code::InvalidConfig.error("no bucket")))), Ok(())), failure);
    }
}
