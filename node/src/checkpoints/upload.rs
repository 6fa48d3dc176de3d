//! Brings the bucket in line with the catalog: uploads what it lacks, and deletes what it shouldn't have.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::checkpoint::{
    Checkpoint, CheckpointId, CheckpointManifest, CheckpointState, MANIFEST_FORMAT,
};
use embank_api::{Code, Result};
use tokio::time::{sleep, timeout};

use super::{Catalog, Coordinator, Use, awaits_upload};
use crate::bucket::Uploaded;
use crate::effort::{PATIENCE, RETRY_PAUSE};
use crate::place::Order;

/// How often leftovers are looked for, when nothing else happens.
const COLLECTION_PAUSE: Duration = Duration::from_secs(60 * 60);
const FAILED_RETRY_PAUSE: Duration = Duration::from_secs(5);
const COLLECTION_RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Those that somebody may be waiting for come first, and then the newest that has failed.
fn next_upload(catalog: &Catalog) -> Option<&Checkpoint> {
    catalog.oldest_in(CheckpointState::Local).or_else(|| catalog.checkpoints().rfind(|it| awaits_upload(it)))
}

impl Coordinator {
    pub(super) async fn tend_bucket(self: Arc<Self>) {
        let (mut changes, mut failing_since) = (self.catalog.subscribe(), None);
        let is_urgent = |catalog: &Catalog| catalog.oldest_in(CheckpointState::Local).is_some();
        loop {
            let next = next_upload(&self.catalog.borrow()).map(|checkpoint| checkpoint.id.clone());
            if let Some(id) = next {
                match self.try_upload(&id, &mut failing_since).await {
                    Ok(true) if next_upload(&self.catalog.borrow()).is_none() => continue,
                    // Retention keeps pace even if uploads never pause.
                    Ok(true) => drop(self.collect().await),
                    _ => {
                        sleep(RETRY_PAUSE).await;
                        let _ = timeout(FAILED_RETRY_PAUSE, changes.wait_for(is_urgent)).await;
                    }
                }
                continue;
            }
            let outcome = self.collect().await;
            let pause = outcome.as_ref().map_or(COLLECTION_RETRY_PAUSE, |()| COLLECTION_PAUSE);
            if let Err(error) = &outcome {
                tracing::warn!("deleting old checkpoints of {} from the bucket: {error}", self.table());
            }
            let has_work = |catalog: &Catalog| {
                next_upload(catalog).is_some() || (outcome.is_ok() && !catalog.unwanted_remote.is_empty())
            };
            let _ = timeout(pause, changes.wait_for(has_work)).await;
        }
    }

    /// Records the outcome, and tells whether the checkpoint is now complete.
    async fn try_upload(
        self: &Arc<Self>,
        id: &CheckpointId,
        failing_since: &mut Option<Instant>,
    ) -> Result<bool> {
        let _transferring = self.transferring.lock().await;
        let (checkpoint, _in_use) = self.take_into_use(id.as_str(), Use::Writing)?;
        let error = match self.upload(checkpoint).await {
            Ok(complete) => {
                *failing_since = None;
                self.edit_one(id, |it| *it = Checkpoint { local: it.local, ..complete })?;
                tracing::info!("checkpoint {id} of {} is complete", self.table());
                return Ok(true);
            }
            Err(error) => error,
        };
        // Nothing else says that the local copy is gone or damaged.
        let may_pass = error.code != Code::Corrupt;
        let is_patient = may_pass && failing_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
        self.edit_one(id, |checkpoint| {
            if !is_patient && checkpoint.state == CheckpointState::Local {
                tracing::error!("checkpoint {id} of {} failed: {error}", self.table());
                checkpoint.state = CheckpointState::Failed;
            } else if checkpoint.error.is_none() {
                tracing::warn!("the upload of checkpoint {id} of {} is tried again: {error}", self.table());
            } else if may_pass {
                // The first cause stays, since every change is written to disk.
                return;
            }
            checkpoint.local &= may_pass;
            checkpoint.error = Some(error.message);
        })?;
        Ok(false)
    }

    /// Gives the checkpoint as its manifest has it.
    pub(super) async fn upload(&self, checkpoint: Checkpoint) -> Result<Checkpoint> {
        let mut checkpoint = Checkpoint { state: CheckpointState::Complete, error: None, ..checkpoint };
        // The spec may have lost its bucket since the checkpoint was taken.
        let Some(bucket) = &self.bucket else { return Ok(checkpoint) };
        let parts: Vec<Uploaded> = self.shards.ask_all(Order::Upload(checkpoint.id.clone())).await?;
        checkpoint.uploaded_bytes = Some(parts.iter().map(|part| part.sent_bytes).sum());
        (checkpoint.url, checkpoint.local) = (Some(bucket.manifest_url(&checkpoint.id)), false);
        let (membership, knowledge) = (&self.shards.membership, self.shards.knowledge());
        let manifest = CheckpointManifest {
            format: MANIFEST_FORMAT,
            table: membership.in_bucket(knowledge.births.first().copied().unwrap_or_default()),
            layout: membership.layout,
            checkpoint,
            knowledge,
            shards: parts.into_iter().map(|part| part.files).collect(),
        };
        bucket.commit(&manifest).await.map(|()| manifest.checkpoint)
    }

    pub(super) async fn collect(&self) -> Result<()> {
        let _transferring = self.transferring.lock().await;
        let catalog = self.catalog.borrow().clone();
        // A table that has uploaded nothing has no business in the bucket yet.
        let has_been_there = !catalog.entries.is_empty() || !catalog.unwanted_remote.is_empty();
        if let Some(bucket) = self.bucket.as_ref().filter(|_| has_been_there) {
            // What looks left over may be the part of an upload that has arrived so far.
            // The spec may have named another bucket before.
            let is_here = |it: &&Checkpoint| it.url == Some(bucket.manifest_url(&it.id));
            let kept: Vec<_> = catalog.checkpoints().filter(is_here).map(|it| it.id.clone()).collect();
            bucket.collect(&catalog.unwanted_remote, &kept, next_upload(&catalog).is_none()).await?;
        }
        self.edit(|now| now.unwanted_remote.retain(|id| !catalog.unwanted_remote.contains(id)))
    }
}
