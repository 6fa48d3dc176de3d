//! Brings the pods' claims, and the template of new ones, to `storage.size`, and deals with those of
//! pods that have gone.

use std::collections::{BTreeMap, BTreeSet};

use embank_api::spec::{ByteSize, DeletionPolicy};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::events::EventType::Normal;
use serde_json::json;

use super::{Children, Findings};
use crate::crd::EmbeddingTable;
use crate::problem::{Halt, Reason};
use crate::table::PodSet;

pub async fn grow(children: &Children<'_>, set: &PodSet, findings: &mut Findings) -> Result<(), Halt> {
    let table = children.table;
    let wanted = table.spec.storage.size;
    for name in set.pod_names().map(|pod| table.data_claim_name(&pod)) {
        let Some(claim) = children.cached::<PersistentVolumeClaim>(&name) else { continue };
        // Only a bound claim has a capacity, and only a bound one may be changed.
        let Some(capacity) = storage(claim.status.as_ref().and_then(|status| status.capacity.as_ref()))
        else {
            continue;
        };
        let (asked, mut refusal) = (requested(&claim), resize_error(&claim));
        // After the driver's refusal, Kubernetes lets a claim ask for less.
        if capacity < wanted && (asked < Some(wanted) || refusal.is_some() && asked > Some(wanted)) {
            match request(children, &claim, wanted).await.map_err(Halt::from) {
                Err(Halt::Stuck(problem)) => refusal = Some(problem.message),
                outcome => outcome?,
            }
        }
        let granted = if refusal.is_some() { asked.min(Some(capacity)) } else { asked };
        findings.volume_size = findings.volume_size.max(granted);
        if capacity < wanted {
            findings.remarks.push(match refusal {
                Some(why) => {
                    Reason::VolumeCannotGrow.because(format!("claim {name} can't grow to {wanted}: {why}"))
                }
                None => Reason::VolumeGrowing.because(format!("claim {name} is growing to {wanted}")),
            });
        }
    }
    Ok(())
}

/// A StatefulSet's claim template can't change. So it is deleted without its pods, which the next adopts.
pub async fn check_template(children: &Children<'_>, set: &StatefulSet) -> Result<(), Halt> {
    if set.metadata.deletion_timestamp.is_none() {
        let template = set.spec.as_ref().and_then(|spec| spec.volume_claim_templates.as_ref()?.first());
        if template.and_then(requested).is_none_or(|size| size == children.table.spec.storage.size) {
            return Ok(());
        }
        children.delete_unless_changed(set, DeleteParams::orphan()).await?;
    }
    Err(Reason::Updating.because(format!("StatefulSet {} is being replaced", set.name_any())).into())
}

/// Deletes every data claim of the table but those of these pods.
pub async fn delete_except(children: &Children<'_>, sets: &[PodSet]) -> kube::Result<()> {
    let kept = BTreeSet::from_iter(
        sets.iter().flat_map(PodSet::pod_names).map(|pod| children.table.data_claim_name(&pod)),
    );
    for claim in children.data_claims() {
        if !kept.contains(&claim.name_any()) && claim.metadata.deletion_timestamp.is_none() {
            children.delete_unless_changed(&*claim, DeleteParams::background()).await?;
        }
    }
    Ok(())
}

/// Tells of the claims that stay as a set goes from `before` pods to fewer, or that more pods find in their
/// place. A node empties its volume when it stops being a shard, and never takes rows from a stale one.
pub async fn announce_retained(
    resource: &EmbeddingTable,
    children: &Children<'_>,
    before: u32,
    set: &PodSet,
) {
    let Children { cluster, table } = *children;
    let (pods, reason, fate) = if set.pods < before {
        (set.pods..before, "VolumeRetained", "stays, as deletionPolicy says, though its shard has gone")
    } else {
        (before..set.pods, "VolumeReused", "was retained from an earlier shard, and is used as an empty one")
    };
    for name in pods.map(|index| table.data_claim_name(&set.pod_name(index))) {
        let is_kept = table.spec.deletion_policy == DeletionPolicy::Retain;
        if is_kept && children.cached::<PersistentVolumeClaim>(&name).is_some() {
            cluster.announce(resource, Normal, reason, &format!("claim {name} {fate}")).await;
        }
    }
}

fn requested(claim: &PersistentVolumeClaim) -> Option<ByteSize> {
    storage(claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref())
}

fn resize_error(claim: &PersistentVolumeClaim) -> Option<String> {
    let mut conditions = claim.status.as_ref()?.conditions.iter().flatten();
    let error = conditions
        .find(|condition| condition.type_.ends_with("ResizeError") && condition.status == "True")?;
    Some(error.message.clone().unwrap_or_else(|| error.type_.clone()))
}

async fn request(children: &Children<'_>, claim: &PersistentVolumeClaim, size: ByteSize) -> kube::Result<()> {
    let patch =
        json!({"metadata": {"uid": claim.uid()}, "spec": {"resources": {"requests": {"storage": size}}}});
    let claims = children.cluster.api::<PersistentVolumeClaim>(children.namespace());
    claims.patch(&claim.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
}

fn storage(resources: Option<&BTreeMap<String, Quantity>>) -> Option<ByteSize> {
    resources?.get("storage")?.0.parse().ok()
}
