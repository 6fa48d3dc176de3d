//! Restores a checkpoint in place, so that a reader finds the whole old state or the whole new one.
//!
//! Every shard first *stages* a checked copy, and serves on; a failure so far changes nothing. Then
//! every shard is *held*, which it records and which stops it serving, and only then does any
//! *switch*. Shard 0 is held first and switches last. So a held shard is the record that a restore
//! was decided, and from then on it is tried until it ends, across restarts.

use std::sync::Arc;

use embank_api::checkpoint::Restored;
use embank_api::status::Knowledge;
use embank_api::{Code, Context, Error, Result, ensure};
use embank_client::route::Destination;
use embank_engine::{Folder, Restoration};
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

use super::{Coordinator, InUse, Use};
use crate::effort::{PATIENCE, RETRY_PAUSE, patiently};
use crate::place::Order;

/// A restore that was decided and hasn't ended.
pub(super) struct Underway {
    restoration: Restoration,
    _in_use: Option<InUse>,
    trouble: Option<Error>,
}

impl Coordinator {
    /// `gate` is shut while the shards switch.
    pub async fn restore(
        self: &Arc<Self>,
        wanted: &str,
        retry_key: Option<&str>,
        gate: Arc<RwLock<()>>,
    ) -> Result<Restored> {
        let first = &self.shards.local().next().expect("shard 0 is here").slot;
        // Every restore raises the epoch, so no later one starts from the same.
        let keyless = format!("epoch {}", self.shards.epoch().number);
        let token = retry_key.map_or(keyless, |key| format!("key {key} for {wanted}"));
        // `latest` may have moved since the first attempt.
        let earlier = first.with_folder(Folder::last_restoration)?;
        let earlier = earlier.filter(|earlier| retry_key.is_some() && earlier.token == token);
        let wanted = earlier.as_ref().map_or(wanted, |earlier| earlier.checkpoint.as_str());
        let (checkpoint, in_use) = self.take_into_use(wanted, Use::Reading)?;
        let restoration = Restoration { checkpoint: checkpoint.id.clone(), token };
        let staged = self.shards.ask_all::<Knowledge>(Order::Stage(restoration.clone())).await;
        staged.map_err(|error| match &checkpoint.url {
            Some(url) if error.code == Code::NotFound => {
                error.within(format_args!("it was uploaded to {url}"))
            }
            _ => error,
        })?;
        let (this, decided) = (self.clone(), restoration.clone());
        // A task of its own, so that a caller who hangs up doesn't stop it halfway.
        let deciding = tokio::spawn(async move { this.decide(decided, in_use, &gate).await });
        deciding.await.or_code(Code::Internal, "restoring a checkpoint")??;

        let is_ours = |underway: &Underway| underway.restoration == restoration;
        let mut changes = self.restoring.subscribe();
        let _ = timeout(PATIENCE, changes.wait_for(|now| !now.as_ref().is_some_and(is_ours))).await;
        if let Some(Underway { trouble, .. }) = changes.borrow().as_ref().filter(|it| is_ours(it)) {
            let why = trouble.as_ref().map_or("", |error| &error.message);
            return Err(
                Code::Unavailable.error(format!("the restore has begun, and will end once it can: {why}"))
            );
        }
        patiently(|| self.shards.statuses()).await?;
        let (id, epoch) = (&checkpoint.id, self.shards.epoch().number);
        let stands = first.with_folder(|folder| folder.has_finished(&restoration)).unwrap_or(false);
        ensure!(stands, Conflict, "another restore has taken the place of that to checkpoint {id}");
        self.edit(|catalog| catalog.accepted_epoch = Some(epoch))?;
        Ok(Restored { checkpoint, epoch })
    }

    /// It takes the place of a restore that is stuck.
    async fn decide(&self, restoration: Restoration, in_use: InUse, gate: &RwLock<()>) -> Result<()> {
        // A checkpoint that a shard is still writing would be lost with that shard's memory.
        let _cutting = self.cutting_once(|catalog| catalog.being_written().next().is_none()).await;
        // This fails if a move has ended meanwhile.
        self.edit(|_| {})?;
        // A shard may have gone meanwhile, and this is the last moment at which that changes nothing.
        self.shards.ask_all::<Knowledge>(Order::Stage(restoration.clone())).await?;
        let _shut = gate.write().await;
        tracing::info!("restoring {} to checkpoint {}", self.table(), restoration.checkpoint);
        let hold = self.shards.request(Order::Hold(restoration.clone()));
        self.restoring.send_replace(Some(Underway { restoration, _in_use: Some(in_use), trouble: None }));
        // From here on, the background task tries again whatever fails.
        if self.shards.places[0].ask::<Knowledge>(&hold).await.is_ok() {
            let _ = self.advance().await;
        }
        Ok(())
    }

    /// Finds a restore that a crash interrupted. Where every shard is here, it ends before the table opens.
    pub(super) async fn resume_restore(self: &Arc<Self>) -> Result<()> {
        let request = self.shards.request(Order::Held);
        for place in self.shards.places.iter().filter(|place| !place.is_remote()) {
            self.adopt(place.ask(&request).await?);
        }
        if self.shards.places.iter().any(Destination::is_remote) {
            return Ok(());
        }
        self.advance().await.inspect_err(|_| drop(self.restoring.send_replace(None)))
    }

    fn adopt(self: &Arc<Self>, held_for: Option<Restoration>) {
        if let Some(restoration) = held_for.filter(|_| self.restoring.borrow().is_none()) {
            tracing::info!("going on with the restore of {} to {}", self.table(), restoration.checkpoint);
            let in_use = self.take_into_use(restoration.checkpoint.as_str(), Use::Reading).ok();
            self.restoring.send_replace(Some(Underway {
                restoration,
                _in_use: in_use.map(|it| it.1),
                trouble: None,
            }));
        }
    }

    pub(super) async fn finish_restores(self: Arc<Self>) {
        // Shard 0 may have lost its volume in the middle of one, so the others are asked once.
        let (mut changes, mut have_answered) = (self.restoring.subscribe(), false);
        loop {
            if have_answered {
                let _ = changes.wait_for(Option::is_some).await;
            }
            let cutting = self.cutting.lock().await;
            if !have_answered {
                let answers = self.shards.ask_each::<Option<Restoration>>(0, Order::Held).await;
                have_answered = answers.iter().all(Result::is_ok);
                answers.into_iter().flatten().for_each(|held_for| self.adopt(held_for));
            }
            let outcome = self.advance().await;
            drop(cutting);
            if outcome.is_err() || !have_answered {
                sleep(RETRY_PAUSE / 4).await;
            }
        }
    }

    /// Tries once to end the restore that is under way. No cut runs meanwhile.
    async fn advance(&self) -> Result<()> {
        let Some(restoration) = self.restoring.borrow().as_ref().map(|it| it.restoration.clone()) else {
            return Ok(());
        };
        let outcome = self.switch_all(&restoration).await;
        self.restoring.send_modify(|underway| match (&outcome, underway) {
            (Err(error), Some(Underway { trouble, .. })) => {
                if trouble.replace(error.clone()).is_none() {
                    tracing::warn!("the restore of {} is tried again: {error}", self.table());
                }
            }
            (_, underway) => *underway = None,
        });
        outcome
    }

    async fn switch_all(&self, restoration: &Restoration) -> Result<()> {
        let (shards, this) = (&self.shards, || restoration.clone());
        shards.ask_all::<Knowledge>(Order::Stage(this())).await?;
        shards.places[0].ask::<Knowledge>(&shards.request(Order::Hold(this()))).await?;
        for order in [Order::Hold(this()), Order::Switch(this())] {
            for answer in shards.ask_each::<Knowledge>(1, order).await {
                shards.learn(&answer?);
            }
        }
        shards.learn(&shards.places[0].ask(&shards.request(Order::Switch(this()))).await?);
        // So that every node refuses the clients from before. Shard 0 does already.
        let _ = shards.statuses().await;
        Ok(())
    }
}
