//! Bounds the memory of requests and replies in flight. Past the bound a request is refused, not
//! queued: nodes that forward to each other could otherwise wait for each other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use embank_api::plan::REQUEST_BYTES;
use embank_api::{Code, Context, Result, ensure, pages};
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::pace::{Pace, SLOWEST_BYTES_PER_SECOND};

/// The part of the plan's allowance for the process that is meant for requests.
const LEAST_BYTES: u64 = 16 << 20;

pub struct Budget {
    total: usize,
    bytes: Arc<Semaphore>,
    timeout: Duration,
}

/// Bytes that count against the budget until they are dropped.
pub struct Counted<T> {
    pub contents: T,
    share: OwnedSemaphorePermit,
}

impl Budget {
    /// `spare_memory` is what the process's limit leaves beyond the plan.
    pub fn new(spare_memory: u64, timeout: Duration) -> Self {
        let total = spare_memory.saturating_add(LEAST_BYTES).min(REQUEST_BYTES) as usize;
        Self { total, bytes: Arc::new(Semaphore::new(total)), timeout }
    }

    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let mebibytes = self.total >> 20;
        ensure!(
            bytes <= self.total,
            TooLarge,
            "this needs {bytes} bytes, but the node has {mebibytes} MiB for requests"
        );
        let share = self.bytes.clone().try_acquire_many_owned(bytes as u32);
        share.map_err(|_| {
            Code::Busy.error(format!("requests and replies in flight would take over {mebibytes} MiB"))
        })
    }

    pub fn count<T>(&self, bytes: usize, allocate: impl FnOnce() -> T) -> Result<Counted<T>> {
        Ok(Counted { share: self.take(bytes)?, contents: allocate() })
    }

    /// Counts a body as it arrives, so that a length alone takes nothing from others.
    pub async fn read(&self, body: Body, limit: usize) -> Result<Counted<Vec<u8>>> {
        let limit = limit.min(self.total);
        let fits = |bytes: usize| {
            ensure!(bytes <= limit, TooLarge, "the body is over the limit of {limit} bytes");
            Ok(())
        };
        let announced = body.size_hint().lower() as usize;
        fits(announced)?;
        let mut read = self.count(0, || pages::room(announced))?;
        let (mut chunks, mut pace) = (body.into_data_stream(), Pace::new(self.timeout));
        loop {
            let asked = Instant::now();
            let next = tokio::time::timeout(pace.left(), chunks.next()).await.map_err(|_| {
                Code::InvalidRequest.error(format!(
                    "the body stopped, or is slower than {SLOWEST_BYTES_PER_SECOND} bytes a second"
                ))
            })?;
            let Some(chunk) = next else { return Ok(read) };
            let chunk = chunk.or_code(Code::InvalidRequest, "reading the body")?;
            pace.record(asked.elapsed(), chunk.len());
            fits(read.contents.len() + chunk.len())?;
            read.share.merge(self.take(chunk.len())?);
            read.contents.extend_from_slice(&chunk);
        }
    }
}

impl<T: bytemuck::Pod> AsRef<[u8]> for Counted<Vec<T>> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.contents)
    }
}

impl<T: bytemuck::Pod + Send> From<Counted<Vec<T>>> for Body {
    fn from(counted: Counted<Vec<T>>) -> Self {
        Bytes::from_owner(counted).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tight_memory_limit_shrinks_the_budget() {
        let budget = Budget::new(4 << 20, Duration::MAX);
        let refusal = |bytes| budget.count(bytes, || ()).err().map(|error| error.code);
        let held = budget.count(15 << 20, || ());
        assert_eq!([5 << 20, 6 << 20, 21 << 20].map(refusal), [None, Some(Code::Busy), Some(Code::TooLarge)]);
        drop(held);
        assert_eq!(refusal(20 << 20), None);
    }
}
