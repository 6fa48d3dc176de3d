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
    status::report(&resource, survey(&resource, &cluster).await?, &cluster).await?;
    Ok(Action::requeue(POLL_PERIOD))
}

async fn survey(resource: &EmbeddingTable, cluster: &Cluster) -> kube::Result<Findings> {
    let mut findings = Findings::default();
    match converge(resource, cluster, &mut findings).await {
        Ok(()) => {}
        Err(Halt::Stuck(problem)) => findings.not_ready = Some(problem),
        Err(Halt::Retry(error)) => return Err(error),
    }
    // Pods may well be serving an earlier spec.
    if let Ok(table) = &Table::outline(resource) {
        let children = Children { cluster, table };
        let pods = children.pods();
        findings.ready_shards = pods.iter().flatten().filter(|pod| readiness::is_ready(pod)).count() as u32;
        if pods[0].as_deref().is_some_and(readiness::is_ready) {
            // A table that the operator can't reach may serve its clients well.
            let listed = async { FirstShard::connect(&children).await?.checkpoints().await }.await;
            let complain =
                |error: &_| tracing::warn!(table = %table.identity, "can't list checkpoints: {error}");
            findings.checkpoints = listed.inspect_err(complain).ok();
        }
    }
    Ok(findings)
}

async fn converge(resource: &EmbeddingTable, cluster: &Cluster, findings: &mut Findings) -> Result<(), Halt> {
    let (table, settings, now) = (&Table::check(resource)?, &cluster.settings, Timestamp::now());
    let children = Children { cluster, table };
    // Built first, so that a fault in the spec leaves every object as it was.
    let (manifest, mut template) = (objects::config_map(table)?, objects::pod_template(table, settings)?);
    let policy = objects::network_policy(table, settings)?;

    let credentials = credentials::ensure(&children, now).await?;
    findings.remarks.extend(credentials.warning);
    objects::set_fingerprint(&mut template, &manifest, &credentials.read_at_start);
    match policy {
        Some(policy) => children.apply(policy).await?,
        None => children.remove::<NetworkPolicy>(&table.name()).await?,
    }
    children.apply(objects::service(table)).await?;
    children.apply(objects::headless_service(table)).await?;
    children.apply(objects::disruption_budget(table)).await?;
    let existing = children.get::<StatefulSet>(&table.name()).await?;
    children.apply(manifest).await?;
    let set =
        cluster.apply(existing.clone(), objects::stateful_set(table, template, existing.as_deref())).await?;
    if let Some(labels) = &settings.pod_monitor_labels {
        children.apply(objects::pod_monitor(table, labels)).await?;
    }
    volumes::grow(&children, findings).await?;

    let pods = children.pods();
    for pod in readiness::stranded(&set, &pods) {
        children.delete_unless_changed(pod).await?;
    }
    let claim = |name: &str| children.cached(name);
    Ok(readiness::assess(table, &set, &pods, claim, now)?)
}
