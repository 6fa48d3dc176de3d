//! Bounds the number of connections, and drops those that don't take their replies.

use std::future::{Ready, ready};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum_server::accept::Accept;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep, sleep};

use super::pace::Pace;

/// Connections past the limit that are kept for one request, so that probes are answered and
/// clients are told why. Any more are closed.
const SPARE: usize = 64;

#[derive(Clone)]
pub struct Gate {
    regular: Arc<Semaphore>,
    spare: Arc<Semaphore>,
    /// Serves the spare connections.
    crowded: Router,
    timeout: Duration,
}

impl Gate {
    pub fn new(most: usize, timeout: Duration, crowded: Router) -> Self {
        Self { regular: Semaphore::new(most).into(), spare: Semaphore::new(SPARE).into(), crowded, timeout }
    }

    fn admit(&self, socket: TcpStream, router: Router) -> io::Result<(Connection, Router)> {
        let (place, router) = match self.regular.clone().try_acquire_owned() {
            Ok(place) => (place, router),
            Err(_) => {
                (self.spare.clone().try_acquire_owned().map_err(io::Error::other)?, self.crowded.clone())
            }
        };
        socket.set_nodelay(true)?;
        Ok((Connection { socket, pace: Pace::new(self.timeout), stall: None, _place: place }, router))
    }
}

impl Accept<TcpStream, Router> for Gate {
    type Stream = Connection;
    type Service = Router;
    type Future = Ready<io::Result<(Connection, Router)>>;

    fn accept(&self, socket: TcpStream, router: Router) -> Self::Future {
        ready(self.admit(socket, router))
    }
}

pub struct Connection {
    socket: TcpStream,
    pace: Pace,
    /// Since when the socket has been full, and the end of our patience.
    stall: Option<(Instant, Pin<Box<Sleep>>)>,
    _place: OwnedSemaphorePermit,
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, pace, stall, .. } = self.get_mut();
        let Poll::Ready(written) = Pin::new(socket).poll_write_vectored(cx, pieces)? else {
            let (_, patience) = stall.get_or_insert_with(|| (Instant::now(), Box::pin(sleep(pace.left()))));
            return patience.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()));
        };
        pace.record(stall.take().map_or(Duration::ZERO, |(since, _)| since.elapsed()), written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
