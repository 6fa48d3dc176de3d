//! What the `frequency` policy adds to the clock, after S3-FIFO. In a full cache a new row starts on
//! probation, where it displaces only other new rows. So a scan passes through a sixteenth of the
//! cache, and a trainer still finds the rows of its last lookups there for the update.

use std::collections::VecDeque;

use embank_api::Result;
use embank_api::plan::PROBATION_SHARE;

use super::index::{Entry, Index};
use crate::ghosts::Ghosts;

/// A row's own update gives it one unit, which shows nothing.
const HEAT_TO_STAY: u16 = 2;

pub struct Probation {
    /// Oldest first. An id whose row was deleted stays until its turn.
    queue: VecDeque<i64>,
    limit: usize,
    ghosts: Ghosts,
}

impl Probation {
    /// A cache too small to spare a row has none.
    pub fn new(capacity: usize) -> Result<Option<Self>> {
        let limit = capacity / PROBATION_SHARE;
        let make = |ghosts| Self { queue: VecDeque::with_capacity(limit), limit, ghosts };
        (limit > 0).then(|| Ghosts::new(capacity).map(make)).transpose()
    }

    pub fn expect(&self, id: i64) {
        self.ghosts.expect(id);
    }

    /// For a row that took a victim's place. One that was turned away not long ago needs no probation.
    pub fn welcome(&mut self, index: &mut Index, entry: Entry) {
        let id = index.id(entry);
        if !self.ghosts.knows(id) {
            index.set_probation(entry, true);
            self.queue.push_back(id);
        }
    }

    pub fn choose_victim(&mut self, index: &mut Index) -> Entry {
        while self.queue.len() >= self.limit {
            let id = self.queue.pop_front().expect("the limit is above zero");
            if let Some(&ahead) = self.queue.get(8) {
                index.prefetch(ahead);
                self.ghosts.expect(ahead);
            }
            let Some(entry) = index.find(id) else { continue };
            if index.set_probation(entry, false) && index.heat(entry) < HEAT_TO_STAY {
                self.ghosts.remember(id);
                return entry;
            }
        }
        index.choose_victim()
    }
}
