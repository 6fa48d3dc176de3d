//! Sends each shard its part of a request. Clients and nodes both route with this.

use embank_api::request::{Lookup, Write};
use embank_api::split::{Part, merge_lookup, split_lookup, split_write};
use embank_api::{Result, pages};
use futures::future::join_all;

/// What keeps a write from being applied to the wrong state, or twice.
#[derive(Clone, Copy, Default)]
pub struct Guards<'a> {
    pub epoch: Option<u64>,
    pub retry_key: Option<&'a str>,
}

/// A shard, wherever it runs. It validates what it is given.
pub trait Destination: Sync {
    fn is_remote(&self) -> bool;
    fn lookup(
        &self,
        lookup: &Lookup,
        epoch: Option<u64>,
        out: &mut [f32],
    ) -> impl Future<Output = Result<()>> + Send;
    /// Refuses a write that couldn't be delivered, before any shard gets its part.
    fn check_write(&self, write: &Write) -> Result<()>;
    fn write(&self, write: &Write, guards: Guards) -> impl Future<Output = Result<()>> + Send;
    fn prefetch(&self, ids: &[i64], epoch: Option<u64>) -> impl Future<Output = Result<()>> + Send;
}

/// A local shard works when it is first polled, so the requests to the others go out before that.
fn remote_first<R>(shards: &[impl Destination], mut parts: Vec<Part<R>>) -> Vec<Part<R>> {
    parts.sort_by_key(|part| (!shards[part.shard as usize].is_remote(), part.shard));
    parts
}

/// Lets every part finish, then reports a failure that retrying can't mend before one that it can.
async fn all(calls: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let errors = join_all(calls).await.into_iter().filter_map(Result::err);
    errors.min_by_key(|error| error.code.is_retryable()).map_or(Ok(()), Err)
}

pub async fn lookup(
    shards: &[impl Destination],
    dimension: usize,
    lookup: &Lookup<'_>,
    epoch: Option<u64>,
    out: &mut [f32],
) -> Result<()> {
    let expected = lookup.result_rows() * dimension;
    embank_api::ensure!(
        out.len() == expected,
        InvalidRequest,
        "the result has {expected} numbers, not {}",
        out.len()
    );
    if let [only] = shards {
        return only.lookup(lookup, epoch, out).await;
    }
    lookup.validate()?;
    let parts = remote_first(shards, split_lookup(lookup, shards.len() as u32));
    let mut answers: Vec<_> =
        parts.iter().map(|part| pages::zeros(part.request.result_rows() * dimension)).collect();
    let mut calls = Vec::new();
    for (part, out) in parts.iter().zip(&mut answers) {
        calls.push(shards[part.shard as usize].lookup(&part.request, epoch, out));
    }
    all(calls).await?;
    // In shard order, so that every node and client rounds a bag's sum alike.
    let mut answers: Vec<_> = parts.iter().zip(answers.iter().map(Vec::as_slice)).collect();
    answers.sort_by_key(|(part, _)| part.shard);
    merge_lookup(lookup, answers.into_iter(), dimension, out);
    Ok(())
}

pub async fn write(
    shards: &[impl Destination],
    dimension: usize,
    write: &Write<'_>,
    guards: Guards<'_>,
) -> Result<()> {
    if let [only] = shards {
        only.check_write(write)?;
        return only.write(write, guards).await;
    }
    write.validate(dimension)?;
    let parts = remote_first(shards, split_write(write, shards.len() as u32, dimension));
    let mut calls = Vec::new();
    for part in &parts {
        shards[part.shard as usize].check_write(&part.request)?;
        calls.push(shards[part.shard as usize].write(&part.request, guards));
    }
    all(calls).await
}

pub async fn prefetch(shards: &[impl Destination], ids: &[i64], epoch: Option<u64>) -> Result<()> {
    if let [only] = shards {
        return only.prefetch(ids, epoch).await;
    }
    let lookup = Lookup::of(ids);
    lookup.validate()?;
    let parts = split_lookup(&lookup, shards.len() as u32);
    let mut calls = Vec::new();
    for part in &parts {
        calls.push(shards[part.shard as usize].prefetch(&part.request.ids, epoch));
    }
    all(calls).await
}
