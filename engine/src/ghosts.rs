//! Remembers ids that a cache turned away, so that it can tell one that comes back from a scan.

use embank_api::Result;
use embank_api::key::{Key, scale};

use crate::slab::{Slab, prefetch_line};

/// Sixteen bits of each id's hash, in a place that a later id may take.
pub struct Ghosts(Slab<u16>);

impl Ghosts {
    pub fn new(count: usize) -> Result<Self> {
        Slab::zeroed(count.max(1)).map(Self)
    }

    fn place_and_print(&self, id: i64) -> (usize, u16) {
        // Keys arrive sorted, and a shard has only a range of them.
        let hash = Key::of(!id).0;
        (scale(hash, self.0.len()), (hash as u16).max(1))
    }

    pub fn expect(&self, id: i64) {
        prefetch_line(&self.0[self.place_and_print(id).0]);
    }

    pub fn knows(&self, id: i64) -> bool {
        let (place, print) = self.place_and_print(id);
        self.0[place] == print
    }

    pub fn remember(&mut self, id: i64) {
        let (place, print) = self.place_and_print(id);
        self.0[place] = print;
    }
}
