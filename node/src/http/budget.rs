//! Bounds the memory of requests and replies in flight. Past the bound a request is refused, not
//! queued: nodes that forward to each other could otherwise wait for each other.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use embank_api::{Code, Context, Result, ensure};
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Room for the largest request and its reply.
const BYTES_IN_FLIGHT: usize = 768 << 20;
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

pub struct Budget(Arc<Semaphore>);

/// Bytes that count against the budget until they are dropped.
pub struct Counted<T> {
    pub contents: T,
    share: OwnedSemaphorePermit,
}

impl Budget {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(BYTES_IN_FLIGHT)))
    }

    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let share = self.0.clone().try_acquire_many_owned(bytes as u32);
        share.map_err(|_| Code::Busy.error("too many bytes of requests and replies are in flight"))
    }

    pub fn count<T>(&self, bytes: usize, allocate: impl FnOnce() -> T) -> Result<Counted<T>> {
        Ok(Counted { share: self.take(bytes)?, contents: allocate() })
    }

    /// Counts a body as it arrives, so that a length alone takes nothing from others.
    pub async fn read(&self, body: Body, limit: usize) -> Result<Counted<Vec<u8>>> {
        let fits = |bytes: usize| {
            ensure!(bytes <= limit, TooLarge, "the body is over the limit of {limit} bytes");
            Ok(())
        };
        let announced = body.size_hint().lower() as usize;
        fits(announced)?;
        let mut read = self.count(0, || Vec::with_capacity(announced))?;
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = tokio::time::timeout(LONGEST_SILENCE, chunks.next())
            .await
            .or_code(Code::InvalidRequest, "reading the body")?
        {
            let chunk = chunk.or_code(Code::InvalidRequest, "reading the body")?;
            fits(read.contents.len() + chunk.len())?;
            read.share.merge(self.take(chunk.len())?);
            read.contents.extend_from_slice(&chunk);
        }
        Ok(read)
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
