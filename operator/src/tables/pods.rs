//! Runs one StatefulSet of a table: its volumes, the files that its pods read, and its rolls.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::jiff::Timestamp;
use kube::api::DeleteParams;

use super::{Children, Findings, readiness, sets, volumes};
use crate::objects;
use crate::problem::{Halt, Problem};
use crate::table::PodSet;

/// The inner result is what keeps its pods from all serving `desired`.
pub async fn run(
    children: &Children<'_>,
    set: &PodSet,
    desired: StatefulSet,
    findings: &mut Findings,
) -> Result<Result<(), Problem>, Halt> {
    let Children { cluster, table } = *children;
    volumes::grow(children, set, findings).await?;
    let existing = children.get::<StatefulSet>(&set.name).await?;
    // Before the StatefulSet, whose new pods read them.
    write_files(children, set, existing.as_deref()).await?;
    if let Some(existing) = &existing {
        volumes::check_template(children, existing).await?;
    }
    let (applied, pods) = (cluster.apply(existing, desired).await?, children.pods(set));

    let absent_for = cluster.absent_for(&table.identity.uid, pods.iter().position(Option::is_none));
    let readiness =
        readiness::assess(&applied, &pods, absent_for, |name| children.cached(name), Timestamp::now());
    // While the new spec is failing, a pod that only restarts is better off with the old one.
    if !(table.created && readiness.as_ref().is_err_and(|problem| problem.reason.is_fault())) {
        let next = readiness::next_to_roll(&applied, &pods).filter(|_| table.follows);
        for pod in readiness::stranded(&applied, &pods).into_iter().chain(next) {
            children.delete_unless_changed(pod, DeleteParams::background()).await?;
        }
    }
    Ok(readiness)
}

async fn write_files(
    children: &Children<'_>,
    set: &PodSet,
    existing: Option<&StatefulSet>,
) -> Result<(), Halt> {
    let (table, live) = (children.table, sets::live(children));
    let sets = Vec::from_iter(live.iter().map(|set| &**set).chain(existing));
    let pod_sets = sets.iter().map(|set| PodSet::of(set)).chain([set.clone()]);
    let pods = Vec::from_iter(pod_sets.flat_map(|set| children.pods(&set)).flatten());
    let templates = sets.iter().filter_map(|set| set.spec.as_ref()?.template.spec.as_ref());
    let users: Vec<&PodSpec> = pods.iter().filter_map(|pod| pod.spec.as_ref()).chain(templates).collect();
    let files = children.get(&table.manifest_name()).await?;
    let desired = objects::config_map(table, objects::manifest(table)?, files.as_deref(), &users);
    Ok(children.cluster.apply(files, desired).await.map(drop)?)
}
