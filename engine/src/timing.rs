use std::time::Instant;

use embank_api::stats::Latency;
use parking_lot::Mutex;

/// Collects how long a tier takes over its batches.
#[derive(Default)]
pub struct Timer(Mutex<Latency>);

/// Records its own lifetime.
pub struct Timing<'a>(&'a Timer, Instant);

impl Timer {
    pub fn start(&self) -> Timing<'_> {
        Timing(self, Instant::now())
    }

    pub fn latency(&self) -> Latency {
        *self.0.lock()
    }
}

impl Drop for Timing<'_> {
    fn drop(&mut self) {
        let time = self.1.elapsed();
        self.0.0.lock().record(time);
    }
}
