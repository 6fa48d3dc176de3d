//! How long ago rows were written.
//!
//! A store with expiry has a clock of its own, in seconds, that runs only while it is open. Rows are
//! stamped from it on their way in, and each copy of the store keeps its reading. So neither downtime,
//! a checkpoint's time in a bucket nor a step of the machine's clock makes a row older.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use embank_api::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::Clock;
use crate::{checked_json, durable};

const FILE: &str = "AGES";
const FORMAT: u32 = 1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    format: u32,
    pub now: u32,
    /// The stamp of the rows that have none.
    began: u32,
    /// No row counts as written before this.
    pub earliest: u32,
}

impl Reading {
    /// There is none where expiry was off.
    pub fn of(snapshot: &Path) -> Result<Option<Self>> {
        let path = snapshot.join(FILE);
        let read = || {
            let bytes = durable::at(&path, std::fs::read(&path))?;
            checked_json::decode(&bytes, FORMAT).map_err(|error| error.within(path.display()))
        };
        path.exists().then(read).transpose()
    }

    pub fn write(&self, snapshot: &Path) -> Result<()> {
        durable::write(&snapshot.join(FILE), &checked_json::encode(self)?)
    }

    /// A stamp can be ahead of the clock, which a crash sets back.
    pub fn age(&self, stamp: Option<u32>) -> u32 {
        self.now.saturating_sub(stamp.unwrap_or(self.began).max(self.earliest))
    }
}

pub struct Ages {
    /// Its `now` is that of `opened`.
    reading: Mutex<Reading>,
    opened: Duration,
    clock: Clock,
}

impl Ages {
    /// Goes on from the snapshot's reading. Without one, every row is new.
    pub fn resume(snapshot: &Path, clock: Clock) -> Result<Self> {
        let opened = clock();
        // Starting at the time of day puts it past the stamps of any earlier time with expiry on.
        let now = opened.as_secs() as u32;
        let fresh = Reading { format: FORMAT, now, began: now, earliest: now };
        Ok(Self { reading: Mutex::new(Reading::of(snapshot)?.unwrap_or(fresh)), opened, clock })
    }

    /// A clock that stands still, for a store that takes the rows of others with their ages.
    pub fn stopped_at(now: u32) -> Self {
        let reading = Mutex::new(Reading { format: FORMAT, now, began: now, earliest: 0 });
        Self { reading, opened: Duration::ZERO, clock: Arc::new(|| Duration::ZERO) }
    }

    /// Comes before any write with expiry off, since that would leave the reading wrong.
    pub fn forget(snapshot: &Path) -> Result<()> {
        let path = snapshot.join(FILE);
        if !path.exists() {
            return Ok(());
        }
        durable::remove(&path).and_then(|()| durable::sync(snapshot))
    }

    pub fn read(&self) -> Reading {
        let (reading, open_for) = (*self.reading.lock(), (self.clock)().saturating_sub(self.opened));
        Reading { now: reading.now.saturating_add(open_for.as_secs() as u32), ..reading }
    }

    /// Rounded up, so that no row seems older than it is.
    pub fn stamp(&self) -> u32 {
        self.read().now.saturating_add(1)
    }

    /// Notes that every row stamped by then has been deleted or written again.
    pub fn note_swept(&self, until: u32) {
        let earliest = &mut self.reading.lock().earliest;
        *earliest = until.max(*earliest);
    }
}
