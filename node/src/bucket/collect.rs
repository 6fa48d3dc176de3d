//! Deletes checkpoints from the bucket, and what nothing refers to.

use std::collections::HashSet;
use std::time::Duration;

use embank_api::Result;
use embank_api::checkpoint::{CheckpointId, CheckpointManifest};
use embank_engine::durable;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use tokio::task::block_in_place;

use super::{Bucket, usable};

/// What no manifest names stays this long, and so does a pin that isn't renewed.
const GRACE: Duration = Duration::from_secs(24 * 60 * 60);
const DELETES_AT_ONCE: usize = 16;

fn is_old(object: &ObjectMeta) -> bool {
    jiff::Timestamp::now().as_second() - object.last_modified.timestamp() > GRACE.as_secs() as i64
}

fn hashes(manifest: Option<CheckpointManifest>) -> Vec<String> {
    manifest.iter().flat_map(CheckpointManifest::pieces).map(|piece| piece.hash.clone()).collect()
}

impl Bucket {
    /// Removes the `doomed` checkpoints, then the pieces that only they needed and, with `leftovers`,
    /// old ones that nothing needs. No upload may run meanwhile, since it could count on any piece.
    pub async fn collect(
        &self,
        doomed: &[CheckpointId],
        kept: &[CheckpointId],
        leftovers: bool,
    ) -> Result<()> {
        let (mut needed, mut released, mut read) = (HashSet::new(), HashSet::new(), HashSet::new());
        for id in doomed {
            released.extend(hashes(usable(self.manifest(id).await)?));
            self.remove(&self.manifest_path(id)).await?;
        }
        for id in self.checkpoint_ids().await? {
            let manifest = usable(self.manifest(&id).await)?;
            read.extend(manifest.is_some().then_some(id));
            needed.extend(hashes(manifest));
        }
        // The pieces of a manifest that is missing or damaged wait for it to be put back or deleted.
        if let Some(id) = kept.iter().find(|id| !read.contains(*id)) {
            tracing::warn!("no space is freed in the bucket while {} can't be read", self.manifest_url(id));
            return Ok(());
        }
        // After the manifests have gone, when no new reader can find them.
        for pin in self.list("pins").await? {
            if is_old(&pin) {
                self.remove(&pin.location).await?;
            } else {
                needed.extend(hashes(usable(self.pinned(&pin).await)?));
            }
        }
        let mut unneeded = self.list("files").await?;
        unneeded.retain(|piece| {
            let hash = piece.location.filename().unwrap_or_default();
            !needed.contains(hash) && (released.contains(hash) || (leftovers && is_old(piece)))
        });
        let removals = stream::iter(unneeded).map(|piece| async move { self.remove(&piece.location).await });
        removals.buffer_unordered(DELETES_AT_ONCE).try_collect::<()>().await?;
        block_in_place(|| self.remove_drafts())
    }

    /// In a folder, the library writes `<name>#<n>` and renames it, and never lists such names.
    fn remove_drafts(&self) -> Result<()> {
        let Some(root) = &self.folder else { return Ok(()) };
        for folder in ["files", "checkpoints", "pins"].map(|name| root.join(name)) {
            for (name, path) in durable::list(&folder).unwrap_or_default() {
                let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
                if name.contains('#') && age() > Some(GRACE) {
                    durable::remove(&path)?;
                }
            }
        }
        Ok(())
    }
}
