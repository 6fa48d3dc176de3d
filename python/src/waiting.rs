//! Waiting without the GIL, in a way that Ctrl-C and deadlines can end.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use embank_api::{Code, Context, Result, ensure};
use pyo3::Python;
use tokio::runtime::Runtime;

use crate::{Failure, Outcome};

const SIGNAL_CHECK_PAUSE: Duration = Duration::from_millis(100);

/// Runs `work` until it ends, `timeout` passes, Ctrl-C is pressed or `go_on` fails.
pub fn wait<T>(
    runtime: &Runtime,
    timeout: Option<Duration>,
    work: impl Future<Output = Result<T>>,
    go_on: impl Fn(Python) -> Outcome<()>,
) -> Outcome<T> {
    let (mut work, start, timeout) = (std::pin::pin!(work), Instant::now(), timeout.unwrap_or(Duration::MAX));
    while let Some(left) = timeout.checked_sub(start.elapsed()) {
        let pause = left.min(SIGNAL_CHECK_PAUSE);
        if let Ok(outcome) = runtime.block_on(async { tokio::time::timeout(pause, &mut work).await }) {
            return Ok(outcome?);
        }
        // Outside the runtime, since a handler may call the table.
        Python::attach(|py| {
            py.check_signals()?;
            go_on(py)
        })?;
    }
    Err(Failure::new("DeadlineExceeded", &format!("the table didn't answer within {timeout:?}")))
}

/// Tells jobs on other threads that their caller was interrupted.
#[derive(Default)]
pub struct Abandoned(AtomicBool);

impl Abandoned {
    pub fn check(&self) -> Result<()> {
        ensure!(!self.0.load(Relaxed), Unavailable, "the call was interrupted");
        Ok(())
    }
}

type Work<'a, T> = dyn FnOnce(&Abandoned) -> Outcome<T> + Send + 'a;

/// A call that is ready to run without the GIL.
pub struct Job<'a, T>(Box<Work<'a, T>>);

impl<'a, T: Send> Job<'a, T> {
    pub fn new(work: impl FnOnce(&Abandoned) -> Outcome<T> + Send + 'a) -> Self {
        Self(Box::new(work))
    }

    pub fn run(self, py: Python) -> Outcome<T> {
        py.detach(|| self.0(&Abandoned::default()))
    }
}

/// Each job gets a thread, and may finish even if another fails.
pub fn run_together<T: Send>(py: Python, mut jobs: Vec<Job<T>>) -> Outcome<()> {
    if jobs.len() < 2 {
        return jobs.pop().map_or(Ok(()), |job| job.run(py).map(drop));
    }
    let abandoned = &Abandoned::default();
    py.detach(|| {
        std::thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for job in jobs {
                let sender = sender.clone();
                let thread = std::thread::Builder::new()
                    .spawn_scoped(scope, move || sender.send(job.0(abandoned).map(drop)));
                thread.or_code(Code::Unavailable, "starting a thread")?;
            }
            drop(sender);
            let mut first = Ok(());
            loop {
                match outcomes.recv_timeout(SIGNAL_CHECK_PAUSE) {
                    Ok(outcome) => first = first.and(outcome),
                    Err(RecvTimeoutError::Disconnected) => return first,
                    Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())
                        .inspect_err(|_| abandoned.0.store(true, Relaxed))?,
                }
            }
        })
    })
}
