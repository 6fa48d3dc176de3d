//! The steps of a move, as each node takes them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::checkpoint::CheckpointId;
use embank_api::manifest::TableIdentity;
use embank_api::reshard::Sharding;
use embank_api::{Code, Context, Result, ensure};
use embank_engine::fail_point;
use parking_lot::Mutex;
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{MutexGuard, watch};
use tokio::task::block_in_place;

use super::Member;
use super::build::Fetched;
use crate::effort::Progress;
use crate::local::Access;

/// How long a node stays in an attempt without a word from node 0.
pub const LEASE: Duration = Duration::from_secs(15);

/// The body of `POST /v1/tables/{t}/moves`.
#[derive(Serialize, Deserialize)]
pub struct StepRequest {
    table: TableIdentity,
    step: Step,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Step {
    /// Gives the node's [`Sharding`].
    Tell,
    /// Takes the place of any earlier attempt.
    Join {
        from: Sharding,
        to: Sharding,
    },
    /// Renews the lease, and gives the bytes done and expected.
    Renew(Sharding),
    Fetch(Sharding, CheckpointId),
    Freeze(Sharding),
    Build(Sharding, CheckpointId),
    Hold(Sharding),
    End {
        to: Sharding,
        committed: bool,
    },
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Joined,
    Frozen,
    Built,
    Held,
    Ended,
}

pub struct Attempt {
    pub to: Sharding,
    pub progress: Progress,
    pub fetched: tokio::sync::Mutex<Fetched>,
    stage: watch::Sender<Stage>,
    renewed: Mutex<Instant>,
}

impl Attempt {
    fn stage(&self) -> Stage {
        *self.stage.borrow()
    }

    fn require(&self, stage: Stage) -> Result<()> {
        ensure!(self.stage() == stage, Conflict, "the move isn't at that step");
        Ok(())
    }

    async fn unless_ended(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let mut stage = self.stage.subscribe();
        tokio::select! {
            outcome = work => outcome,
            _ = stage.wait_for(|&stage| stage == Stage::Ended) => Err(Code::Conflict.error("the move has ended")),
        }
    }
}

impl Member {
    pub(super) async fn ask<T: DeserializeOwned>(self: &Arc<Self>, node: u32, step: Step) -> Result<T> {
        if node != self.config.node() {
            return self.ask_peer(node, step).await;
        }
        let answer = self.take_step(StepRequest { table: self.config.table.identity.clone(), step }).await;
        let answer = answer.map_err(|error| error.within(format_args!("node {node}")))?;
        serde_json::from_value(answer).or_code(Code::Internal, "a node's answer")
    }

    pub(super) async fn ask_peer<T: DeserializeOwned>(&self, node: u32, step: Step) -> Result<T> {
        let request = StepRequest { table: self.config.table.identity.clone(), step };
        let call =
            self.config.peers()[node as usize].call(Method::POST, &["v1", "tables", self.name(), "moves"]);
        let answer = call.json(&request).unhurried().receive().await;
        answer.map_err(|error| error.within(format_args!("node {node}")))
    }

    pub async fn take_step(self: &Arc<Self>, request: StepRequest) -> Result<Value> {
        let (ours, theirs) = (&self.config.table.identity, &request.table);
        ensure!(ours == theirs, InvalidConfig, "it runs the table {ours}, but another node runs {theirs}");
        let this = self.clone();
        // A task of its own, so that a caller who hangs up doesn't stop it halfway.
        let step = tokio::spawn(async move { this.carry_out(request.step).await });
        step.await.or_code(Code::Internal, "a step of a move")?
    }

    async fn carry_out(&self, step: Step) -> Result<Value> {
        match step {
            Step::Tell => return Ok(json!(self.sharding()?)),
            Step::Renew(to) => {
                let attempt = self.attempt_for(to)?;
                *attempt.renewed.lock() = Instant::now();
                return Ok(json!((attempt.progress.done_bytes(), attempt.progress.total_bytes())));
            }
            Step::Join { from, to } => self.join(from, to).await?,
            Step::Fetch(to, id) => {
                let attempt = self.attempt_for(to)?;
                attempt.unless_ended(self.fetch_ahead(&attempt, &id)).await?;
            }
            Step::Freeze(to) => {
                let (_turn, attempt) = (self.take_turn().await?, self.attempt_for(to)?);
                attempt.require(Stage::Joined)?;
                self.table()?.restrict(Access::Lookups);
                attempt.stage.send_replace(Stage::Frozen);
            }
            Step::Build(to, id) => {
                let attempt = self.attempt_for(to)?;
                attempt.require(Stage::Frozen)?;
                attempt.unless_ended(self.build(&attempt, &id)).await?;
                let _turn = self.take_turn().await?;
                attempt.require(Stage::Frozen)?;
                attempt.stage.send_replace(Stage::Built);
            }
            Step::Hold(to) => self.hold(to).await?,
            Step::End { to, committed } => {
                let _turn = self.take_turn().await?;
                // A node that has restarted or lost its lease has found the end by itself.
                if let Ok(attempt) = self.attempt_for(to) {
                    self.end(&attempt, committed).await?;
                }
            }
        }
        Ok(Value::Null)
    }

    pub(super) async fn take_turn(&self) -> Result<MutexGuard<'_, bool>> {
        let turn = self.turn.lock().await;
        ensure!(*turn && self.fault.get().is_none(), Unavailable, "the node is stopping");
        Ok(turn)
    }

    fn attempt_for(&self, to: Sharding) -> Result<Arc<Attempt>> {
        let attempt = self.attempt.lock().clone().filter(|attempt| attempt.to == to);
        attempt.ok_or_else(|| Code::Conflict.error("it has restarted, or given the move up"))
    }

    async fn join(&self, from: Sharding, to: Sharding) -> Result<()> {
        self.check_can_have(to.shards)?;
        let _turn = self.take_turn().await?;
        let earlier = self.attempt.lock().clone();
        if let Some(earlier) = earlier {
            ensure!(earlier.to.generation < to.generation, Unavailable, "it takes part in a later move");
            self.give_up(&earlier).await?;
        }
        self.hear_of(from);
        let (_, ours) = (self.table()?, self.sharding()?);
        let is_in_step = (ours.generation, ours.shards) == (from.generation, from.shards);
        ensure!(is_in_step, Unavailable, "it has {} shards, from another move than node 0", ours.shards);
        let is_later = to.generation > ours.generation && to.first_birth.is_some();
        ensure!(is_later, InvalidRequest, "a move must be later than the last, and name the table's birth");
        *self.attempt.lock() = Some(Arc::new(Attempt {
            to,
            progress: Progress::default(),
            fetched: Default::default(),
            stage: watch::Sender::new(Stage::Joined),
            renewed: Instant::now().into(),
        }));
        Ok(())
    }

    async fn hold(&self, to: Sharding) -> Result<()> {
        let (_turn, attempt) = (self.take_turn().await?, self.attempt_for(to)?);
        attempt.require(Stage::Built)?;
        let (table, bucket) = (self.table()?, self.bucket(to.first_birth)?);
        block_in_place(|| self.site.hold(to, bucket.url()))?;
        attempt.stage.send_replace(Stage::Held);
        table.restrict(Access::Nothing);
        Ok(())
    }

    pub(super) async fn end_if_expired(&self) -> Result<()> {
        let attempt = self.attempt.lock().clone();
        let Some(attempt) = attempt.filter(|it| it.renewed.lock().elapsed() > LEASE) else { return Ok(()) };
        let _turn = self.take_turn().await?;
        if attempt.stage() != Stage::Ended {
            tracing::warn!("node 0 has gone silent in the move of {}", self.name());
            self.give_up(&attempt).await?;
        }
        Ok(())
    }

    /// Unless node 0 has committed it, which it can have only if this node is held.
    async fn give_up(&self, attempt: &Attempt) -> Result<()> {
        let (to, is_held) = (attempt.to, attempt.stage() == Stage::Held);
        self.end(attempt, is_held && self.bucket(to.first_birth)?.decide(to, false).await?).await
    }

    async fn end(&self, attempt: &Attempt, committed: bool) -> Result<()> {
        if committed {
            attempt.require(Stage::Held)?;
            return self.switch(attempt.to).await;
        }
        self.table()?.restrict(Access::Everything);
        self.leave_attempt();
        block_in_place(|| self.site.release())
    }

    /// The attempt stays until the end, since that keeps its folder.
    pub(super) async fn switch(&self, to: Sharding) -> Result<()> {
        // Only a test's pause or kill counts here: there is no way back.
        let _ = block_in_place(|| fail_point(format_args!("move switch")));
        self.enter(to).await?;
        self.leave_attempt();
        tracing::info!("table {} has {} shards now", self.name(), to.shards);
        Ok(())
    }

    fn leave_attempt(&self) {
        self.attempt.lock().take().map(|attempt| attempt.stage.send_replace(Stage::Ended));
    }
}
