//! Keeps a checkpoint's pieces from its table's retention while another table or process reads it.
//!
//! A reader stores a copy of the manifest as a pin. Retention still deletes the checkpoint, but
//! leaves the pieces that a pin names. They go as leftovers once the pin has.

use std::time::Duration;

use embank_api::checkpoint::{CheckpointId, CheckpointManifest, select};
use embank_api::{Code, Result};
use embank_engine::checked_json;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutPayload};
use tokio::task::JoinSet;

use super::{Bucket, fail_point};

const RENEWAL_PAUSE: Duration = Duration::from_secs(60 * 60);

/// One that is dropped instead of released runs out by itself.
pub struct Pin {
    bucket: Bucket,
    path: Path,
    renewal: JoinSet<()>,
}

impl Bucket {
    pub(super) async fn pinned(&self, pin: &ObjectMeta) -> Result<CheckpointManifest> {
        let name = pin.location.filename().unwrap_or_default();
        self.manifest_at(&pin.location, &format!("{}/pins/{name}", self.url)).await
    }

    /// Finds a checkpoint that retention has deleted too, if another reader holds it.
    pub async fn manifest_or_pinned(&self, id: &CheckpointId) -> Result<CheckpointManifest> {
        let listed = self.manifest(id).await;
        if listed.is_err() {
            for pin in self.list("pins").await? {
                if pin.location.filename().is_some_and(|name| name.starts_with(id.as_str()))
                    && let Ok(manifest) = self.pinned(&pin).await
                {
                    return Ok(manifest);
                }
            }
        }
        listed
    }

    /// As [`Self::manifest_or_pinned`], by id, name or step.
    pub async fn find_manifest_or_pinned(&self, which: &str) -> Result<CheckpointManifest> {
        if let Ok(id) = CheckpointId::try_from(which.to_owned()) {
            return self.manifest_or_pinned(&id).await;
        }
        let listed = self.find_manifest(which).await;
        if listed.as_ref().is_err_and(|error| error.code == Code::NotFound) {
            for pin in self.list("pins").await? {
                if let Ok(manifest) = self.pinned(&pin).await
                    && select([&manifest.checkpoint], which).is_ok()
                {
                    return Ok(manifest);
                }
            }
        }
        listed
    }

    /// Keys that can only read get no pin, and go on without. Every piece is checked either way.
    pub async fn pin(&self, manifest: &CheckpointManifest) -> Result<Option<Pin>> {
        let id = &manifest.checkpoint.id;
        let reader = format!("{}-{}", jiff::Timestamp::now().as_nanosecond(), std::process::id());
        let path = self.path("pins", &format!("{id}.{reader}.json"));
        let copy = PutPayload::from(checked_json::encode(manifest)?);
        fail_point("put", &path)?;
        if let Err(error) = self.reached(self.store.put(&path, copy.clone()).await) {
            tracing::warn!(
                "retention may remove checkpoint {id} while it is read, since it can't be pinned: {error}"
            );
            return Ok(None);
        }
        let (mut renewal, store, renewed) = (JoinSet::new(), self.store.clone(), path.clone());
        renewal.spawn(async move {
            loop {
                tokio::time::sleep(RENEWAL_PAUSE).await;
                let _ = store.put(&renewed, copy.clone()).await;
            }
        });
        // If the checkpoint went before the pin came, the download names the first piece that it misses.
        Ok(Some(Pin { bucket: self.clone(), path, renewal }))
    }
}

impl Pin {
    pub async fn release(pin: Option<Self>) {
        let Some(mut pin) = pin else { return };
        pin.renewal.shutdown().await;
        if let Err(error) = pin.bucket.remove(&pin.path).await {
            tracing::warn!("a pin stays until it runs out: {error}");
        }
    }
}
