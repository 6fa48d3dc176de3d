//! Lookups in a serving table, whose shards have replicas that switch versions at different moments.
//! Clients and nodes both route with this.
//!
//! Each shard answers from the version that it serves, and names it. Nearly always the names agree.
//! If they don't, the lookup is made again for one version by name, which works because a replica holds
//! a new version before any switches to it, and the old one until all have.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use embank_api::checkpoint::CheckpointId;
use embank_api::request::{Lookup, Write};
use embank_api::{Code, Error, Result};

use crate::node::Retries;
use crate::route::{self, Destination, Guards};

/// How long a replica may take while there is another to ask.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// One that failed is asked last for this long, or for ten times what its failure cost.
const LEAST_SHUNNING: Duration = Duration::from_secs(2);

/// One copy of a shard, wherever it runs. It doesn't retry.
pub trait Replica: Sync {
    fn is_remote(&self) -> bool;
    /// Answers from `version`, or else from the one that it serves, and gives the one that it used.
    fn lookup_version(
        &self,
        lookup: &Lookup,
        version: Option<&CheckpointId>,
        out: &mut [f32],
    ) -> impl Future<Output = Result<CheckpointId>> + Send;
    fn prefetch_served(&self, ids: &[i64]) -> impl Future<Output = Result<()>> + Send;
}

pub fn read_only(table: &str) -> Error {
    Code::ReadOnly.error(format!(
        "table {table} is read-only, since it has spec.follow; writes and checkpoints belong to its source"
    ))
}

/// The replicas of one shard.
pub struct Replicas<R> {
    members: Vec<R>,
    shunned_until: Mutex<Vec<Option<Instant>>>,
    turn: AtomicUsize,
}

impl<R: Replica> Replicas<R> {
    pub fn new(members: Vec<R>) -> Self {
        assert!(!members.is_empty(), "a shard has a replica");
        let shunned_until = Mutex::new(vec![None; members.len()]);
        Self { members, shunned_until, turn: usize::from(rand::random::<u16>()).into() }
    }

    /// One in this process comes first, and those that failed lately last. The others take turns.
    fn order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.members.len());
        if order.len() > 1 {
            let (until, now) = (self.shunned_until.lock().expect("no holder panics"), Some(Instant::now()));
            let rank = |&index: &usize| (until[index] > now, self.members[index].is_remote());
            order.sort_by_key(rank);
            let equals = order.partition_point(|index| rank(index) == rank(&order[0]));
            order[..equals].rotate_left(self.turn.fetch_add(1, Relaxed) % equals);
        }
        order
    }

    fn shun(&self, index: usize, cost: Duration) {
        let until = Instant::now() + (10 * cost.min(ANSWER_TIMEOUT)).max(LEAST_SHUNNING);
        self.shunned_until.lock().expect("no holder panics")[index] = Some(until);
    }

    /// Gives the answer, or the error that is most worth a retry.
    async fn lookup(
        &self,
        lookup: &Lookup<'_>,
        version: Option<&CheckpointId>,
        out: &mut [f32],
    ) -> Result<CheckpointId> {
        let mut errors = Vec::<Error>::new();
        for index in self.order() {
            let (member, start) = (&self.members[index], Instant::now());
            let answer = member.lookup_version(lookup, version, out);
            let is_last = errors.len() + 1 == self.members.len();
            // One that refused only for the moment is a better hope than one that hangs.
            let is_last =
                is_last && !errors.iter().any(|it| matches!(it.code, Code::Busy | Code::WrongVersion));
            let answer = if is_last { answer.await } else { briefly(answer).await };
            let Err(error) = answer else { return answer };
            match error.code {
                Code::Busy | Code::WrongVersion => {}
                Code::Unavailable | Code::Corrupt | Code::Internal | Code::WrongShard => {
                    self.shun(index, start.elapsed())
                }
                _ => return Err(error),
            }
            errors.push(error);
        }
        Err(errors.into_iter().max_by_key(|error| error.code.is_retryable()).expect("a shard has a replica"))
    }

    /// The lookup may go to any replica, so each gets the hint. It is enough that one takes it.
    async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        let hints = self.members.iter().map(|member| briefly(member.prefetch_served(ids)));
        futures::future::join_all(hints).await.into_iter().reduce(Result::or).expect("a shard has a replica")
    }
}

async fn briefly<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Code::Unavailable.error(format!("a replica didn't answer within {ANSWER_TIMEOUT:?}"));
    tokio::time::timeout(ANSWER_TIMEOUT, answer).await.map_err(late)?
}

/// A shard as one round of a request sees it.
struct Round<'a, R> {
    replicas: &'a Replicas<R>,
    wanted: Option<&'a CheckpointId>,
    answered: OnceLock<CheckpointId>,
}

impl<'a, R> Round<'a, R> {
    fn of(shards: &'a [Replicas<R>], wanted: Option<&'a CheckpointId>) -> Vec<Self> {
        shards.iter().map(|replicas| Self { replicas, wanted, answered: OnceLock::new() }).collect()
    }
}

impl<R: Replica> Destination for Round<'_, R> {
    fn is_remote(&self) -> bool {
        self.replicas.members.iter().all(R::is_remote)
    }

    async fn lookup(&self, lookup: &Lookup<'_>, _: Option<u64>, out: &mut [f32]) -> Result<()> {
        let version = self.replicas.lookup(lookup, self.wanted, out).await?;
        self.answered.get_or_init(|| version);
        Ok(())
    }

    fn check_write(&self, _: &Write) -> Result<()> {
        Err(Code::ReadOnly.error("a replica takes no writes"))
    }

    async fn write(&self, write: &Write<'_>, _: Guards<'_>) -> Result<()> {
        self.check_write(write)
    }

    async fn prefetch(&self, ids: &[i64], _: Option<u64>) -> Result<()> {
        self.replicas.prefetch(ids).await
    }
}

/// Gives the versions that answered, oldest first.
async fn round<R: Replica>(
    shards: &[Replicas<R>],
    dimension: usize,
    lookup: &Lookup<'_>,
    wanted: Option<&CheckpointId>,
    out: &mut [f32],
) -> Result<Vec<CheckpointId>> {
    // With no ids no shard would be asked, and the reply would have no version.
    let round = Round::of(if lookup.ids.is_empty() { &shards[..1] } else { shards }, wanted);
    route::lookup(&round, dimension, lookup, None, out).await?;
    let mut versions = Vec::from_iter(round.into_iter().filter_map(|shard| shard.answered.into_inner()));
    versions.sort();
    versions.dedup();
    Ok(versions)
}

async fn lookup_once<R: Replica>(
    shards: &[Replicas<R>],
    dimension: usize,
    lookup: &Lookup<'_>,
    wanted: Option<&CheckpointId>,
    out: &mut [f32],
) -> Result<CheckpointId> {
    let mut versions = round(shards, dimension, lookup, wanted, out).await?;
    if versions.len() == 1 {
        return Ok(versions.remove(0));
    }
    let mut failure = None;
    for version in versions.into_iter().rev() {
        match round(shards, dimension, lookup, Some(&version), out).await {
            Ok(_) => return Ok(version),
            Err(error) if error.code == Code::WrongVersion || error.code.is_retryable() => {
                failure = Some(error)
            }
            Err(error) => return Err(error),
        }
    }
    let why = failure.expect("some shard answered");
    Err(Code::Unavailable.error(format!("the shards have no version in common: {why}")))
}

/// Fills `out` from one version, which is `wanted` if that is given, and names it.
pub async fn lookup<R: Replica>(
    shards: &[Replicas<R>],
    dimension: usize,
    lookup: &Lookup<'_>,
    wanted: Option<&CheckpointId>,
    patience: Duration,
    out: &mut [f32],
) -> Result<CheckpointId> {
    let mut retries = Retries::within(patience);
    loop {
        match lookup_once(shards, dimension, lookup, wanted, out).await {
            Err(error) => retries.pause_or_fail(error).await?,
            version => return version,
        }
    }
}

pub async fn prefetch<R: Replica>(shards: &[Replicas<R>], ids: &[i64], patience: Duration) -> Result<()> {
    let (round, mut retries) = (Round::of(shards, None), Retries::within(patience));
    while let Err(error) = route::prefetch(&round, ids, None).await {
        retries.pause_or_fail(error).await?;
    }
    Ok(())
}
