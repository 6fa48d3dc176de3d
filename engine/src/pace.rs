//! Keeps the hashing and uploading of checkpoints from taking the cores that training needs.
//!
//! Cores belong to the process, so all its shards and tables share one allowance.

use std::num::NonZero;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::system;

/// While writes go on, paced work gets one core in this many.
const CORES_PER_PACED_CORE: u32 = 8;
/// Longer than a write that this work holds up, or the work would speed up just then.
const WRITERS_GONE_AFTER: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_millis(50);

struct Pace {
    last_write: Option<Instant>,
    next_turn: Option<Instant>,
    /// The time between turns that keeps the last piece of work within the allowance.
    spacing: Duration,
}

static PACE: Mutex<Pace> = Mutex::new(Pace { last_write: None, next_turn: None, spacing: Duration::ZERO });
static CORES: LazyLock<u32> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get) as u32);

impl Pace {
    fn is_written(&self) -> bool {
        self.last_write.is_some_and(|time| time.elapsed() < WRITERS_GONE_AFTER)
    }

    fn take_turn(&mut self) -> Instant {
        let now = Instant::now();
        let turn = self.next_turn.filter(|_| self.is_written()).map_or(now, |next| next.max(now));
        self.next_turn = Some(turn + self.spacing);
        turn
    }
}

pub(crate) fn note_write() {
    PACE.lock().last_write = Some(Instant::now());
}

/// Runs one piece of `work` in its turn, or as soon as nobody writes. Its time on a core counts
/// `weight` times, for work that leads to more elsewhere.
pub fn gently<T>(weight: u32, work: impl FnOnce() -> T) -> T {
    let turn = PACE.lock().take_turn();
    let left = || turn.checked_duration_since(Instant::now()).filter(|_| PACE.lock().is_written());
    while let Some(left) = left() {
        std::thread::sleep(left.min(NAP));
    }
    let before = system::thread_time();
    let result = work();
    let spacing = (system::thread_time() - before) * weight * CORES_PER_PACED_CORE / *CORES;
    PACE.lock().spacing = spacing;
    result
}
