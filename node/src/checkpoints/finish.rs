//! The life of a checkpoint on the shards' disks: finishing it in time, and removing it.

use std::sync::Arc;
use std::time::Duration;

use embank_api::Result;
use embank_api::checkpoint::{Checkpoint, CheckpointId, CheckpointState};
use jiff::{SignedDuration, Timestamp};
use tokio::time::{sleep, timeout};

use super::Coordinator;
use crate::effort::{RETRY_PAUSE, patiently};
use crate::place::{Order, Size, Wanted};

/// A cut that was given up may leave a copy after the order to remove it.
const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);

impl Coordinator {
    pub(super) async fn finish_checkpoints(self: Arc<Self>) {
        let mut changes = self.catalog.subscribe();
        loop {
            let _ = changes.wait_for(|catalog| catalog.being_written().next().is_some()).await;
            // One is listed before it is cut.
            let cutting = self.cutting.lock().await;
            let next = self.catalog.borrow().being_written().next().map(|it| it.id.clone());
            drop(cutting);
            if let Some(id) = next
                && let Err(error) = self.finish(&id).await
            {
                tracing::warn!("finishing checkpoint {id} of {}: {error}", self.table());
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn finish(&self, id: &CheckpointId) -> Result<()> {
        let sizes = patiently(|| self.shards.ask_all::<Size>(Order::Finish(id.clone()))).await;
        self.edit(|catalog| {
            let Some(entry) = catalog.entries.iter_mut().find(|entry| entry.checkpoint.id == *id) else {
                return;
            };
            entry.is_being_written = false;
            self.record(&mut entry.checkpoint, sizes);
        })
    }

    fn record(&self, checkpoint: &mut Checkpoint, sizes: Result<Vec<Size>>) {
        let (id, table) = (&checkpoint.id, self.table());
        let sizes = match sizes {
            Ok(sizes) => sizes,
            Err(error) => {
                tracing::error!("checkpoint {id} of {table} failed: {error}");
                (checkpoint.state, checkpoint.error) = (CheckpointState::Failed, Some(error.message));
                return;
            }
        };
        checkpoint.rows = Some(sizes.iter().map(|size| size.rows).sum());
        checkpoint.bytes = Some(sizes.iter().map(|size| size.bytes).sum());
        checkpoint.local = true;
        if self.bucket.is_none() {
            tracing::info!("checkpoint {id} of {table} is complete");
            (checkpoint.state, checkpoint.error) = (CheckpointState::Complete, None);
        } else if checkpoint.state == CheckpointState::Pending {
            checkpoint.state = CheckpointState::Local;
        }
    }

    /// Only reports the failure. The work goes on, since a large upload would otherwise never end.
    pub(super) async fn enforce_deadlines(self: Arc<Self>) {
        let (mut changes, seconds) = (self.catalog.subscribe(), self.policy.deadline_seconds);
        loop {
            let oldest =
                changes.borrow_and_update().unfinished().next().map(|it| (it.id.clone(), it.created_at));
            let Some((id, created_at)) = oldest else {
                let _ = changes.changed().await;
                continue;
            };
            let left =
                Timestamp::now().duration_until(created_at) + SignedDuration::from_secs(seconds.into());
            if left.is_positive() {
                let _ = timeout(left.unsigned_abs(), changes.changed()).await;
                continue;
            }
            let failed = self.edit_one(&id, |checkpoint| {
                if !checkpoint.state.is_final() {
                    let cause = checkpoint.error.take().map(|cause| format!(": {cause}")).unwrap_or_default();
                    let why = format!("it missed its deadline of {seconds} s{cause}");
                    tracing::error!("checkpoint {id} of {} failed: {why}", self.table());
                    (checkpoint.state, checkpoint.error) = (CheckpointState::Failed, Some(why));
                }
            });
            if failed.is_err() {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Tells the shards what to keep, rather than what to remove, so that nothing is left for good
    /// by a lost order or a lost catalog.
    pub(super) async fn free_disks(self: Arc<Self>) {
        let (mut changes, mut told) = (self.catalog.subscribe(), None);
        loop {
            changes.mark_unchanged();
            if let Err(error) = self.tell_wanted(&mut told).await {
                // Shards are away at every start and restore, and the checkpoints report worse.
                tracing::debug!("removing old checkpoints of {}: {error}", self.table());
                sleep(RETRY_PAUSE).await;
            } else if timeout(LONGEST_PAUSE, changes.changed()).await.is_err() {
                told = None;
            }
        }
    }

    async fn tell_wanted(&self, told: &mut Option<Wanted>) -> Result<()> {
        // Retention may have been waiting for a checkpoint that was in use.
        self.edit(|_| {})?;
        let wanted = self.catalog.borrow().wanted();
        if told.take().as_ref() != Some(&wanted) {
            self.shards.ask_all::<()>(Order::Keep(wanted.clone())).await?;
        }
        *told = Some(wanted);
        Ok(())
    }
}
