//! What a move to another number of shards needs of the checkpoints.

use std::sync::Arc;

use embank_api::checkpoint::{Checkpoint, CheckpointState};
use embank_api::{Code, Context, Result, ensure};
use tokio::sync::MutexGuard;
use tokio::time::timeout;

use super::{Catalog, Cause, Coordinator, InUse, Use, awaits_upload};
use crate::effort::PATIENCE;

/// What a switch to new shards would lose, or have to wait for.
fn hindrance(catalog: &Catalog) -> Option<String> {
    let only_on_disk =
        catalog.being_written().chain(catalog.checkpoints().filter(|it| awaits_upload(it))).next();
    let unsent =
        only_on_disk.map(|it| format!("checkpoint {} isn't uploaded yet; delete it if it can't be", it.id));
    let read = catalog.checkpoints().find(|it| catalog.is_being_read(&it.id));
    unsent.or(read.map(|it| format!("checkpoint {} is being restored or verified", it.id)))
}

impl Coordinator {
    /// Those from before the table had this bucket. They stay complete whatever becomes of this.
    pub async fn upload_old_checkpoints(self: &Arc<Self>) -> Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let is_old = |it: &Checkpoint| {
            it.state == CheckpointState::Complete && it.local && it.url != Some(bucket.manifest_url(&it.id))
        };
        while let Some(Checkpoint { id, .. }) = self.list().into_iter().find(is_old) {
            let _transferring = self.transferring.lock().await;
            let (checkpoint, _in_use) = self.take_into_use(id.as_str(), Use::Writing)?;
            let uploaded = self.upload(checkpoint).await;
            let uploaded = uploaded.map_err(|error| error.within(format_args!("checkpoint {id}")))?;
            self.edit_one(&id, |it| *it = Checkpoint { local: it.local, ..uploaded })?;
        }
        Ok(())
    }

    /// Gives it once it is uploaded. It fails at the first error, since writers may be waiting.
    pub async fn checkpoint_for_move(self: &Arc<Self>) -> Result<(Checkpoint, InUse)> {
        let cut = self.cut_aside(Cause::Move, None, None).await?;
        let (_, in_use) = self.take_into_use(cut.id.as_str(), Use::Writing)?;
        let mut changes = self.catalog.subscribe();
        let outcome = changes.wait_for(|catalog| {
            // Uploads take turns, so an earlier one's trouble is this one's too.
            catalog.get(&cut.id).is_none_or(|it| it.state.is_final())
                || catalog.unfinished().any(|it| it.error.is_some())
        });
        let catalog = outcome.await.or_code(Code::Internal, "waiting for a checkpoint")?;
        match catalog.get(&cut.id) {
            Some(complete) if complete.state == CheckpointState::Complete => Ok((complete.clone(), in_use)),
            ours => {
                let why = ours.into_iter().chain(catalog.unfinished()).find_map(|it| it.error.as_deref());
                Err(Code::Unavailable.error(format!("checkpoint {}: {}", cut.id, why.unwrap_or("deleted"))))
            }
        }
    }

    /// Waits until the bucket has every checkpoint and none is being read. No cut or restore begins until
    /// the result is dropped.
    pub async fn fall_quiet(&self, epoch: u64) -> Result<MutexGuard<'_, ()>> {
        let quiet = timeout(PATIENCE, self.cutting_once(|catalog| hindrance(catalog).is_none())).await;
        let why = |_| {
            hindrance(&self.catalog.borrow()).unwrap_or("checkpoints follow each other with no gap".into())
        };
        let quiet = quiet.map_err(why).map_err(|why| Code::Unavailable.error(why))?;
        self.shards.statuses().await?;
        let is_unchanged = self.restoring.borrow().is_none() && self.shards.epoch().number == epoch;
        ensure!(is_unchanged, Conflict, "the table went back to {}", self.shards.epoch().since);
        Ok(quiet)
    }

    /// Leaves the catalog to the coordinator of the new shards.
    pub fn retire(&self) {
        *self.saving.lock() = false;
    }
}
