//! The reconcile of a table: make its objects match its spec, then report what they do.

mod children;
mod credentials;
mod deletion;
mod following;
mod node;
mod pods;
mod readiness;
mod resharding;
mod sets;
mod status;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use embank_api::spec::{DeletionPolicy, RestoreFrom};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;

pub use children::Children;
pub use node::TableNode;
use resharding::Layout;
use status::Findings;

use crate::cluster::Cluster;
use crate::crd::EmbeddingTable;
use crate::objects;
use crate::problem::Halt;
use crate::table::{PodSet, Table};

/// Checkpoints raise no event, and neither do the user's own Secrets.
const POLL_PERIOD: Duration = Duration::from_secs(15);
/// While the nodes move the table, or load a version that it waits for.
const CLOSE_POLL_PERIOD: Duration = Duration::from_secs(1);

pub async fn reconcile(resource: Arc<EmbeddingTable>, cluster: Arc<Cluster>) -> kube::Result<Action> {
    if resource.metadata.deletion_timestamp.is_some() {
        return deletion::finalize(&resource, &cluster).await;
    }
    let resource = deletion::prepare(resource, &cluster).await?;
    let (findings, outcome) = survey(&resource, &cluster).await;
    outcome?;
    let period = if findings.is_changing { CLOSE_POLL_PERIOD } else { POLL_PERIOD };
    status::report(&resource, findings, &cluster).await?;
    Ok(Action::requeue(period))
}

/// After an error, the findings are only those about the pods and the checkpoints.
async fn survey(resource: &EmbeddingTable, cluster: &Cluster) -> (Findings, kube::Result<()>) {
    let (mut findings, mut outcome) = (Findings::known(resource), Ok(()));
    match converge(resource, cluster, &mut findings).await {
        Ok(()) => {}
        Err(Halt::Stuck(problem)) => findings.not_ready = Some(problem),
        Err(Halt::Retry(error)) => outcome = Err(error),
    }
    // Pods may well be serving an earlier spec.
    if let Ok(table) = &Table::outline(resource) {
        observe(resource, &Children { cluster, table }, &mut findings).await;
    }
    (findings, outcome)
}

async fn observe(resource: &EmbeddingTable, children: &Children<'_>, findings: &mut Findings) {
    let table = children.table;
    let set = if table.follows {
        sets::front(children)
    } else {
        findings.shards.map(|shards| PodSet { name: table.name(), shards, pods: shards })
    };
    let Some(set) = set else { return };
    let pods = children.pods(&set);
    findings.shards = Some(set.shards);
    findings.ready_shards = readiness::ready_shards(table, &set, &pods);
    findings.is_whole = findings.ready_shards == set.shards;
    if !table.follows && pods[0].as_deref().is_some_and(readiness::is_ready) {
        let (node, name) =
            (TableNode::connect(children, &table.first_pod_name()).await, table.identity.clone());
        let listing = async move {
            let listed = async { node?.checkpoints().await }.await;
            // A table that the operator can't reach may serve its clients well.
            listed.inspect_err(|error| tracing::warn!(table = %name, "can't list checkpoints: {error}")).ok()
        };
        findings.checkpoints = children.cluster.errands.latest(resource, listing).flatten();
    }
}

async fn converge(resource: &EmbeddingTable, cluster: &Cluster, findings: &mut Findings) -> Result<(), Halt> {
    let (table, settings) = (&Table::check(resource)?, &cluster.settings);
    let children = &Children { cluster, table };
    // Built first, so that a fault in the spec leaves every object as it was.
    objects::pod_template(table, &table.pod_set(table.name()), settings)?;
    let policy = objects::network_policy(table, settings)?;

    let credentials = credentials::ensure(children, Timestamp::now()).await?;
    findings.remarks.extend(credentials.warning);
    match policy {
        Some(policy) => children.apply(policy).await?,
        None => children.remove::<NetworkPolicy>(&table.name()).await?,
    }
    children.apply(objects::service(table, &sets::for_clients(children))).await?;
    children.apply(objects::headless_service(table)).await?;
    children.apply(objects::disruption_budget(table)).await?;
    if let Some(labels) = &settings.pod_monitor_labels {
        match children.apply(objects::pod_monitor(table, labels)).await {
            Err(Halt::Stuck(problem)) => findings.remarks.push(problem),
            outcome => outcome?,
        }
    }
    let build = |set: &PodSet| {
        let mut template = objects::pod_template(table, set, settings)?;
        objects::set_fingerprint(&mut template, &credentials.read_at_start);
        Ok(objects::stateful_set(table, set, template))
    };
    match &table.spec.follow {
        Some(source) => converge_replicas(resource, children, source, build, findings).await,
        None => converge_shards(resource, children, build, findings).await,
    }
}

async fn converge_shards(
    resource: &EmbeddingTable,
    children: &Children<'_>,
    build: impl Fn(&PodSet) -> embank_api::Result<StatefulSet>,
    findings: &mut Findings,
) -> Result<(), Halt> {
    let (table, layout) = (children.table, Layout::of(resource, children));
    let existing = children.get::<StatefulSet>(&table.name()).await?;
    let set = layout.pod_set(table, existing.as_deref());
    (findings.shards, findings.resharding) = (Some(layout.shards), layout.resharding.clone());
    let pods = pods::run(children, &set, build(&set)?, findings).await?;
    if let Some(existing) = &existing {
        volumes::announce_retained(resource, children, PodSet::of(existing).pods, &set).await;
    }
    if layout.is_settled && table.spec.deletion_policy == DeletionPolicy::Delete {
        volumes::delete_except(children, &[set]).await?;
    }
    resharding::steer(resource, children, pods.is_ok(), findings).await;
    Ok(layout.assess(pods)?)
}

async fn converge_replicas(
    resource: &EmbeddingTable,
    children: &Children<'_>,
    source: &RestoreFrom,
    build: impl Fn(&PodSet) -> embank_api::Result<StatefulSet>,
    findings: &mut Findings,
) -> Result<(), Halt> {
    let set = sets::choose(children, &build).await?;
    let pods = pods::run(children, &set, build(&set)?, findings).await?;
    let mut in_use = Vec::from_iter(sets::live(children).iter().map(|set| PodSet::of(set)));
    in_use.push(set.clone());
    for set in &in_use {
        following::hasten_pin(children, set, source).await?;
    }
    // They hold only copies of what the bucket has.
    volumes::delete_except(children, &in_use).await?;

    let (report, can_serve) = (following::inquire(resource, children, &set).await, pods.is_ok());
    let readiness = following::assess(source, report, pods, findings);
    findings.is_changing |= readiness.as_ref().is_err_and(|problem| !problem.reason.is_fault());
    if can_serve {
        sets::hand_over(children, &set).await?;
    }
    Ok(readiness?)
}
