//! The reconcile of a table: make its objects match its spec, then report what they do.

mod children;
mod credentials;
mod deletion;
mod first_shard;
mod readiness;
mod status;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::jiff::Timestamp;
use kube::api::DeleteParams;
use kube::runtime::controller::Action;

pub use children::Children;
pub use first_shard::FirstShard;
use status::Findings;

use crate::cluster::Cluster;
use crate::crd::EmbeddingTable;
use crate::objects;
use crate::problem::Halt;
use crate::table::Table;

/// Checkpoints raise no event, and neither do the user's own Secrets.
const POLL_PERIOD: Duration = Duration::from_secs(15);

pub async fn reconcile(resource: Arc<EmbeddingTable>, cluster: Arc<Cluster>) -> kube::Result<Action> {
    if resource.metadata.deletion_timestamp.is_some() {
        return deletion::finalize(&resource, &cluster).await;
    }
    let resource = deletion::prepare(resource, &cluster).await?;
    let (findings, outcome) = survey(&resource, &cluster).await;
    outcome?;
    status::report(&resource, findings, &cluster).await?;
    Ok(Action::requeue(POLL_PERIOD))
}

/// After an error, the findings are only those about the pods and the checkpoints.
async fn survey(resource: &EmbeddingTable, cluster: &Cluster) -> (Findings, kube::Result<()>) {
    let (mut findings, mut outcome) = (Findings::default(), Ok(()));
    match converge(resource, cluster, &mut findings).await {
        Ok(()) => {}
        Err(Halt::Stuck(problem)) => findings.not_ready = Some(problem),
        Err(Halt::Retry(error)) => outcome = Err(error),
    }
    // Pods may well be serving an earlier spec.
    if let Ok(table) = &Table::outline(resource) {
        let children = Children { cluster, table };
        let pods = children.pods();
        findings.ready_shards = pods.iter().flatten().filter(|pod| readiness::is_ready(pod)).count() as u32;
        findings.is_whole = findings.ready_shards == table.spec.shards;
        if pods[0].as_deref().is_some_and(readiness::is_ready) {
            let (shard, identity) = (FirstShard::connect(&children).await, table.identity.clone());
            let listing = async move {
                let listed = async { shard?.checkpoints().await }.await;
                // A table that the operator can't reach may serve its clients well.
                listed
                    .inspect_err(|error| tracing::warn!(table = %identity, "can't list checkpoints: {error}"))
                    .ok()
            };
            findings.checkpoints = cluster.errands.latest(resource, listing).flatten();
        }
    }
    (findings, outcome)
}

async fn converge(resource: &EmbeddingTable, cluster: &Cluster, findings: &mut Findings) -> Result<(), Halt> {
    let (table, settings, now) = (&Table::check(resource)?, &cluster.settings, Timestamp::now());
    let children = Children { cluster, table };
    // Built first, so that a fault in the spec leaves every object as it was.
    let (manifest, mut template) = (objects::manifest(table)?, objects::pod_template(table, settings)?);
    let policy = objects::network_policy(table, settings)?;

    let credentials = credentials::ensure(&children, now).await?;
    findings.remarks.extend(credentials.warning);
    objects::set_fingerprint(&mut template, &credentials.read_at_start);
    match policy {
        Some(policy) => children.apply(policy).await?,
        None => children.remove::<NetworkPolicy>(&table.name()).await?,
    }
    children.apply(objects::service(table)).await?;
    children.apply(objects::headless_service(table)).await?;
    children.apply(objects::disruption_budget(table)).await?;
    if let Some(labels) = &settings.pod_monitor_labels {
        match children.apply(objects::pod_monitor(table, labels)).await {
            Err(Halt::Stuck(problem)) => findings.remarks.push(problem),
            outcome => outcome?,
        }
    }
    volumes::grow(&children, findings).await?;

    let (set, pods) = (children.get::<StatefulSet>(&table.name()).await?, children.pods());
    let last_template = set.as_ref().and_then(|set| set.spec.as_ref()?.template.spec.as_ref());
    let users =
        Vec::from_iter(pods.iter().flatten().filter_map(|pod| pod.spec.as_ref()).chain(last_template));
    let files = children.get(&table.manifest_name()).await?;
    cluster.apply(files.clone(), objects::config_map(table, manifest, files.as_deref(), &users)).await?;
    if let Some(set) = &set {
        volumes::check_template(&children, set).await?;
    }
    let set = cluster.apply(set, objects::stateful_set(table, template)).await?;

    let absent_for = cluster.absent_for(&table.identity.uid, pods.iter().position(Option::is_none));
    let readiness = readiness::assess(table, &set, &pods, absent_for, |name| children.cached(name), now);
    // While the new spec is failing, a pod that only restarts is better off with the old one.
    if !(table.created && readiness.as_ref().is_err_and(|problem| problem.reason.is_fault())) {
        for pod in readiness::stranded(&set, &pods) {
            children.delete_unless_changed(pod, DeleteParams::background()).await?;
        }
    }
    Ok(readiness?)
}
