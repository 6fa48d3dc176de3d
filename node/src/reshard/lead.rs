//! Node 0's part: it tries until the table has the number of shards that was asked for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::plan::Plan;
use embank_api::reshard::{Phase, Resharding, ShardCount, Sharding, ShardsRequest};
use embank_api::spec::{MAX_SHARDS, TableSpec};
use embank_api::{Code, Context, Error, Result, ensure};
use parking_lot::Mutex;
use reqwest::Method;
use serde::de::DeserializeOwned;
use tokio::sync::{MutexGuard, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};

use super::Member;
use super::steps::{LEASE, Step};
use crate::checkpoints::Coordinator;
use crate::effort::RETRY_PAUSE;
use crate::{Placement, Table};

const RENEWAL_PAUSE: Duration = Duration::from_millis(500);
/// How long a node may take over a step that is no work.
const ANSWER_TIME: Duration = Duration::from_secs(LEASE.as_secs() / 3);
/// An attempt takes checkpoints and holds writes up, so one that keeps failing becomes rare.
const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);

pub struct Leader {
    wish: watch::Sender<u32>,
    /// Of the attempt that is under way. Its error is kept apart, since that outlasts it.
    underway: Mutex<Option<Resharding>>,
    error: Mutex<Option<String>>,
}

impl Leader {
    pub fn new(wish: u32) -> Self {
        Self { wish: watch::Sender::new(wish), underway: Mutex::default(), error: Mutex::default() }
    }

    fn report(&self, change: impl FnOnce(&mut Resharding)) {
        self.underway.lock().as_mut().map(change);
    }

    fn enter(&self, phase: Phase) {
        self.report(|it| it.phase = phase);
    }

    /// Tells whether it is news.
    fn fail(&self, error: &Error) -> bool {
        self.error.lock().replace(error.message.clone()).as_ref() != Some(&error.message)
    }
}

fn waiting(to: u32) -> Resharding {
    Resharding { to, phase: Phase::Waiting, done_bytes: 0, total_bytes: 0, error: None }
}

impl Member {
    pub async fn shard_count(&self) -> Result<ShardCount> {
        if self.config.node() != 0 {
            let path = ["v1", "tables", self.name(), "shards"];
            return self.config.peers()[0].call(Method::GET, &path).receive().await;
        }
        let underway = self.leader.underway.lock().clone();
        // The wish is known only once the table has opened.
        let shards = if underway.is_some() { self.sharding()?.shards } else { self.table()?.spec().shards };
        let (wish, error) = (*self.leader.wish.borrow(), self.leader.error.lock().clone());
        let resharding = underway.or((wish != shards).then(|| waiting(wish)));
        Ok(ShardCount { shards, resharding: resharding.map(|it| Resharding { error, ..it }) })
    }

    /// Returns at once. Asking for the number in force ends a move that isn't committed yet.
    pub async fn reshard(&self, request: ShardsRequest) -> Result<ShardCount> {
        if self.config.node() != 0 {
            let path = ["v1", "tables", self.name(), "shards"];
            return self.config.peers()[0].call(Method::PUT, &path).json(&request).receive().await;
        }
        let shards = request.shards;
        if shards != self.table()?.spec().shards {
            self.check_can_have(shards)?;
        }
        let mut recorded = Ok(());
        block_in_place(|| {
            self.leader.wish.send_if_modified(|wish| {
                // Asking again brings the next attempt forward, and what went wrong before is no news.
                *self.leader.error.lock() = None;
                if *wish == shards {
                    return true;
                }
                recorded = self.site.record_wish(shards, self.config.table.spec.shards);
                recorded.as_ref().inspect(|()| *wish = shards).is_ok()
            })
        });
        recorded?;
        self.shard_count().await
    }

    pub(super) fn recall_wish(&self) -> Result<()> {
        let manifest = self.config.table.spec.shards;
        if self.config.node() == 0 {
            self.leader.wish.send_replace(block_in_place(|| self.site.wish(manifest))?);
        }
        Ok(())
    }

    pub(super) fn check_can_have(&self, shards: u32) -> Result<()> {
        let is_possible = (1..=MAX_SHARDS).contains(&shards);
        ensure!(is_possible, InvalidConfig, "shards is {shards}, but must be from 1 to {MAX_SHARDS}");
        self.bucket(None)?;
        self.config.with_shards(shards).check_peers()?;
        self.check_room(shards)
    }

    /// The memory limit was checked for the manifest's number of shards.
    pub(super) fn check_room(&self, shards: u32) -> Result<()> {
        let spec: &TableSpec = &self.config.table.spec;
        let more = u64::from(shards.saturating_sub(spec.shards)) * Plan::of(spec)?.ram_bytes();
        ensure!(
            more <= self.spare_memory || matches!(self.config.placement, Placement::One { .. }),
            InvalidConfig,
            "{shards} shards in one process need {} MiB more RAM than its limit allows; see embank plan",
            (more - self.spare_memory).div_ceil(1 << 20)
        );
        Ok(())
    }

    pub(super) async fn lead(self: Arc<Self>) {
        let (mut wishes, mut pause) = (self.leader.wish.subscribe(), RETRY_PAUSE);
        self.record_last_move().await;
        loop {
            let wish = *wishes.borrow_and_update();
            if self.sharding().is_ok_and(|sharding| sharding.shards == wish) {
                (*self.leader.error.lock(), pause) = (None, RETRY_PAUSE);
                let _ = wishes.changed().await;
                continue;
            }
            let outcome = self.attempt_move(wish).await;
            let phase = self.leader.underway.lock().as_ref().map(|it| it.phase);
            if let Err(error) = &outcome
                && self.leader.fail(error)
            {
                tracing::warn!("the move of {} to {wish} shards is tried again: {error}", self.name());
            }
            *self.leader.underway.lock() = None;
            if outcome.is_ok() {
                continue;
            }
            // Nothing was taken or held up while a node or the bucket was away.
            let was_free = phase == Some(Phase::Waiting);
            if timeout(if was_free { RETRY_PAUSE } else { pause }, wishes.changed()).await.is_ok() {
                (*self.leader.error.lock(), pause) = (None, RETRY_PAUSE);
            } else if !was_free {
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }

    /// The spec may name another bucket by now, and a node that loses its volume will look there.
    async fn record_last_move(&self) {
        let Some(moved) = self.sharding().ok().filter(|it| it.generation > 0) else { return };
        let Ok(bucket) = self.bucket(moved.first_birth) else { return };
        while let Err(error) = bucket.decide(moved, true).await {
            self.leader.fail(&error);
            sleep(RETRY_PAUSE).await;
        }
    }

    /// A failure before the commit leaves the old shards serving.
    pub(super) async fn attempt_move(self: &Arc<Self>, shards: u32) -> Result<()> {
        *self.leader.underway.lock() = Some(waiting(shards));
        self.check_can_have(shards)?;
        let table = self.table()?;
        let coordinator = table.coordinator().expect("shard 0 is here");
        table.shards().statuses().await?;
        let from = self.sharding()?;
        let bucket = self.bucket(from.first_birth)?;
        bucket.last_move().await?;
        let now = jiff::Timestamp::now().as_millisecond().unsigned_abs();
        let to = Sharding { generation: now.max(from.generation + 1), shards, ..from };
        let nodes = if self.config.peers().is_empty() { 1 } else { shards.max(from.shards) };

        let held = async {
            self.ask_promptly::<()>(nodes, Step::Join { from, to }).await?;
            let (mut renewal, mut wishes) = (JoinSet::new(), self.leader.wish.subscribe());
            renewal.spawn(self.clone().renew(nodes, to));
            tokio::select! {
                held = self.prepare(&table, coordinator, nodes, to) => held,
                Some(Ok(lost)) = renewal.join_next() => Err(lost),
                _ = wishes.wait_for(|&wish| wish != shards) => Err(Code::Conflict.error("it was called off")),
            }
        };
        let outcome = match held.await {
            Ok(_quiet) => self.commit(to).await.inspect(|()| coordinator.retire()),
            Err(error) => Err(error),
        };
        // A node that misses this asks the bucket, when it starts or its lease runs out.
        let end = Step::End { to, committed: outcome.is_ok() };
        let others = (1..nodes).map(|node| timeout(LEASE, self.ask::<()>(node, end.clone())));
        let (_, ended) = tokio::join!(futures::future::join_all(others), self.ask(0, end.clone()));
        outcome.and(ended)
    }

    /// Ends with every node held.
    async fn prepare<'a>(
        self: &Arc<Self>,
        table: &Table,
        coordinator: &'a Arc<Coordinator>,
        nodes: u32,
        to: Sharding,
    ) -> Result<MutexGuard<'a, ()>> {
        tracing::info!("moving {} from {} to {} shards", self.name(), table.spec().shards, to.shards);
        self.leader.enter(Phase::Preparing);
        coordinator.upload_old_checkpoints().await?;
        let (first, _first_in_use) = coordinator.checkpoint_for_move().await?;
        self.ask_all::<()>(nodes, Step::Fetch(to, first.id)).await?;
        // So that writes aren't held for what could be waited for now.
        drop(coordinator.fall_quiet(table.shards().epoch().number).await?);

        self.leader.enter(Phase::Copying);
        self.ask_all::<()>(nodes, Step::Freeze(to)).await?;
        table.shards().statuses().await?;
        let epoch = table.shards().epoch().number;
        let (last, _last_in_use) = coordinator.checkpoint_for_move().await?;
        self.ask_all::<()>(nodes, Step::Build(to, last.id)).await?;
        let quiet = coordinator.fall_quiet(epoch).await?;

        self.leader.enter(Phase::Switching);
        self.ask_all::<()>(nodes, Step::Hold(to)).await.map(|_| quiet)
    }

    /// A create that failed may have taken effect, so only the bucket can end this.
    async fn commit(&self, to: Sharding) -> Result<()> {
        let bucket = self.bucket(to.first_birth)?;
        loop {
            match bucket.decide(to, true).await {
                Ok(true) => return Ok(()),
                Ok(false) => {
                    return Err(Code::Conflict.error("a node gave the move up before it was committed"));
                }
                Err(error) if self.leader.fail(&error) => {
                    tracing::warn!("{} serves nothing until its move is decided: {error}", self.name());
                }
                Err(_) => {}
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Keeps the nodes' leases and adds up their progress, until one of them is lost.
    async fn renew(self: Arc<Self>, nodes: u32, to: Sharding) -> Error {
        let mut answered = Instant::now();
        loop {
            match self.ask_promptly::<(u64, u64)>(nodes, Step::Renew(to)).await {
                Ok(all) => {
                    answered = Instant::now();
                    self.leader.report(|it| {
                        it.done_bytes = all.iter().map(|&(done, _)| done).sum();
                        it.total_bytes = all.iter().map(|&(done, total)| total.max(done)).sum();
                    });
                }
                Err(error) if !error.code.is_retryable() || answered.elapsed() > 2 * ANSWER_TIME => {
                    return error;
                }
                Err(_) => {}
            }
            sleep(RENEWAL_PAUSE).await;
        }
    }

    async fn ask_all<T: DeserializeOwned>(self: &Arc<Self>, nodes: u32, step: Step) -> Result<Vec<T>> {
        futures::future::try_join_all((0..nodes).map(|node| self.ask(node, step.clone()))).await
    }

    /// Every node gets the step, even if another fails.
    async fn ask_promptly<T: DeserializeOwned>(self: &Arc<Self>, nodes: u32, step: Step) -> Result<Vec<T>> {
        let ask = |node| {
            let answer = timeout(ANSWER_TIME, self.ask(node, step.clone()));
            async move { answer.await.or_code(Code::Unavailable, format!("node {node}"))? }
        };
        futures::future::join_all((0..nodes).map(ask)).await.into_iter().collect()
    }
}
