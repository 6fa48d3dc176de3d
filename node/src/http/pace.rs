//! Tells a slow client from a stuck one. A limit on silence alone would let a trickle hold a share of
//! the memory budget for ever.

use std::time::Duration;

pub const SLOWEST_BYTES_PER_SECOND: u32 = 16 << 10;

/// How much longer a client may keep us waiting. Waiting uses the time up, and bytes earn it back.
#[derive(Clone, Copy)]
pub struct Pace {
    left: Duration,
    most: Duration,
}

impl Pace {
    pub fn new(most: Duration) -> Self {
        Self { left: most, most }
    }

    pub fn left(&self) -> Duration {
        self.left
    }

    pub fn record(&mut self, waited: Duration, bytes: usize) {
        let earned = Duration::from_secs(bytes as u64) / SLOWEST_BYTES_PER_SECOND;
        self.left = (self.left.saturating_sub(waited) + earned).min(self.most);
    }
}
