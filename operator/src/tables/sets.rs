//! The StatefulSets of a serving table, which change without taking a shard's last replica.
//!
//! Where other replicas can stand in, the pods roll. Another shard count or source, or any change to lone
//! replicas, gets a second set instead. The Service turns to that once it is ready, and then the first goes.

use std::sync::Arc;

use embank_api::Result;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Service};
use kube::ResourceExt;
use kube::api::DeleteParams;

use super::{Children, readiness};
use crate::objects;
use crate::problem::{Halt, Reason};
use crate::table::{PodSet, SET_LABEL, Table};

fn existing(children: &Children) -> Vec<Arc<StatefulSet>> {
    let found = children.table.set_names().into_iter().filter_map(|name| children.cached(&name));
    found.filter(|set: &Arc<StatefulSet>| children.table.owns(&**set)).collect()
}

/// Those that aren't being deleted, beginning with the one that clients reach.
pub fn live(children: &Children) -> Vec<Arc<StatefulSet>> {
    let (mut sets, reached) = (existing(children), reached(children));
    sets.retain(|set| set.metadata.deletion_timestamp.is_none());
    sets.sort_by_key(|set| (set.metadata.name != reached, set.creation_timestamp()));
    sets
}

fn reached(children: &Children) -> Option<String> {
    let service = children.cached::<Service>(&children.table.name())?;
    service.spec.as_ref()?.selector.as_ref()?.get(SET_LABEL).cloned()
}

pub fn front(children: &Children) -> Option<PodSet> {
    live(children).first().map(|set| PodSet::of(set))
}

/// The set for the Service. One that is made again, to grow its volumes, is away for a moment.
pub fn for_clients(children: &Children) -> PodSet {
    let table = children.table;
    front(children).unwrap_or_else(|| table.pod_set(reached(children).unwrap_or_else(|| table.name())))
}

/// The set that is to have the present spec.
pub async fn choose(
    children: &Children<'_>,
    build: impl Fn(&PodSet) -> Result<StatefulSet>,
) -> Result<PodSet, Halt> {
    let (table, live) = (children.table, live(children));
    let mut candidates = Vec::new();
    for set in &live {
        let (found, wanted) = (PodSet::of(set), build(&table.pod_set(set.name_any()))?);
        candidates.push(Candidate {
            is_current: objects::has_same_template(set, &wanted),
            has_source: objects::has_same_source(set, &wanted),
            is_serving: children.pods(&found).iter().flatten().any(|pod| readiness::is_ready(pod)),
            found,
        });
    }
    if let Some(name) = reusable(table, &candidates) {
        return Ok(table.pod_set(name));
    }
    let taken = existing(children);
    let unused = table.set_names().into_iter().filter(|name| taken.iter().all(|set| set.name_any() != *name));
    // A set that was deleted, by hand or to grow its volumes, comes back to its claims.
    let lacks_claims = |set: &PodSet| {
        children.cached::<PersistentVolumeClaim>(&table.data_claim_name(&set.pod_name(0))).is_none()
    };
    let is_being_removed = taken.len() > live.len();
    match unused.map(|name| table.pod_set(name)).min_by_key(lacks_claims) {
        Some(set) if !is_being_removed => Ok(set),
        _ => {
            if let Some(unfinished) = live.get(1) {
                remove(children, unfinished).await?;
            }
            Err(Reason::Updating.because("an earlier StatefulSet is being removed").into())
        }
    }
}

struct Candidate {
    found: PodSet,
    is_current: bool,
    has_source: bool,
    /// Whether any of its pods is ready.
    is_serving: bool,
}

fn reusable(table: &Table, sets: &[Candidate]) -> Option<String> {
    let can_roll = |set: &&Candidate| {
        // A pod forwards only to the peers that it was started with.
        let knows_spares = set.found.pods > set.found.shards || set.found.shards == 1;
        set.found.shards == table.spec.shards
            && (table.spec.replicas > 1 && knows_spares && set.has_source || !set.is_serving)
    };
    let chosen = sets.iter().find(|set| set.is_current).or_else(|| sets.iter().rfind(can_roll));
    chosen.map(|set| set.found.name.clone())
}

/// Turns the Service to a set that is ready and then, in a later reconcile, removes the other.
pub async fn hand_over(children: &Children<'_>, set: &PodSet) -> Result<(), Halt> {
    if reached(children).as_ref() != Some(&set.name) {
        children.apply(objects::service(children.table, set)).await?;
        return Err(Reason::Updating
            .because(format!("the Service is turning to StatefulSet {}", set.name))
            .into());
    }
    for other in live(children).iter().filter(|other| other.name_any() != set.name) {
        remove(children, other).await?;
    }
    Ok(())
}

/// In the foreground, so that its name isn't used again before its pods have gone.
async fn remove(children: &Children<'_>, set: &StatefulSet) -> kube::Result<()> {
    children.delete_unless_changed(set, DeleteParams::foreground()).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::table::tests::serving;

    #[test]
    fn pods_roll_only_where_another_replica_stands_in_or_none_serves() {
        let set = |name: &str, shards, is_current, is_serving| Candidate {
            found: PodSet { name: name.into(), shards, pods: 2 * shards },
            is_current,
            has_source: true,
            is_serving,
        };
        let chosen = |replicas: u32, sets: &[Candidate]| {
            reusable(&serving(json!({"shards": 2, "replicas": replicas})), sets)
        };
        assert_eq!(chosen(2, &[set("a", 2, false, true)]).unwrap(), "a");
        assert_eq!(chosen(1, &[set("a", 2, false, false)]).unwrap(), "a");
        assert_eq!(chosen(1, &[set("a", 2, false, true)]), None);
        assert_eq!(chosen(2, &[set("a", 3, false, true)]), None);
        assert_eq!(chosen(2, &[Candidate { has_source: false, ..set("a", 2, false, true) }]), None);
        let lone = PodSet { name: "a".into(), shards: 2, pods: 2 };
        assert_eq!(chosen(2, &[Candidate { found: lone, ..set("a", 2, false, true) }]), None);
        // The first set is away while the second starts, or the edit is taken back.
        assert_eq!(chosen(1, &[set("a", 2, false, false), set("b", 2, true, false)]).unwrap(), "b");
        assert_eq!(chosen(1, &[set("a", 2, true, true), set("b", 2, false, false)]).unwrap(), "a");
    }
}
