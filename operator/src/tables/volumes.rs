//! Grows the shards' claims, since a StatefulSet's claim templates can't change.

use std::collections::BTreeMap;

use embank_api::spec::ByteSize;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Children, Findings};
use crate::problem::{Halt, Reason};

pub async fn grow(children: &Children<'_>, findings: &mut Findings) -> Result<(), Halt> {
    let table = children.table;
    let wanted = table.spec.storage.size;
    for name in (0..table.spec.shards).map(|shard| table.data_claim_name(shard)) {
        let Some(claim) = children.cached::<PersistentVolumeClaim>(&name) else { continue };
        let resources = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref());
        let mut granted = storage(resources.and_then(|resources| resources.requests.as_ref()));
        // Only a bound claim has a capacity, and only a bound one may be changed.
        let capacity = storage(claim.status.as_ref().and_then(|status| status.capacity.as_ref()));
        if capacity.is_some_and(|capacity| capacity < wanted) {
            if granted < Some(wanted) {
                match request(children, &claim, wanted).await.map_err(Halt::from) {
                    Ok(()) => granted = Some(wanted),
                    Err(Halt::Stuck(refusal)) => findings.remarks.push(
                        Reason::VolumeCannotGrow
                            .because(format!("claim {name} can't grow to {wanted}: {}", refusal.message)),
                    ),
                    Err(retry) => return Err(retry),
                }
            }
            if granted >= Some(wanted) {
                findings
                    .remarks
                    .push(Reason::VolumeGrowing.because(format!("claim {name} is growing to {wanted}")));
            }
        }
        findings.volume_size = findings.volume_size.max(granted);
    }
    Ok(())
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
