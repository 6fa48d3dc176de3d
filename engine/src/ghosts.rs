//! Remembers ids that a cache turned away, so that it can tell one that comes back from a scan.

use embank_api::Result;
use embank_api::key::{Key, scale};

use crate::slab::{Slab, prefetch_line};

/// Sixteen bits of each id's hash, in a place that a later id may take.
pub struct Ghosts {
    prints: Slab<u16>,
    turns: i64,
}

impl Ghosts {
    pub fn new(count: usize) -> Result<Self> {
        Slab::zeroed(count.max(1)).map(|prints| Self { prints, turns: 0 })
    }

    fn place_and_print(&self, id: i64) -> (usize, u16) {
        // Keys arrive sorted, and a shard has only a range of them.
        let hash = Key::of(!id).0;
        (scale(hash, self.prints.len()), (hash as u16).max(1))
    }

    pub fn expect(&self, id: i64) {
        prefetch_line(&self.prints[self.place_and_print(id).0]);
    }

    pub fn knows(&self, id: i64) -> bool {
        let (place, print) = self.place_and_print(id);
        self.prints[place] == print
    }

    /// Now and then it doesn't, or two ids with one place could push each other out for ever.
    pub fn remember(&mut self, id: i64) {
        let (place, print) = self.place_and_print(id);
        self.turns += 1;
        if self.prints[place] == 0 || !Key::of(self.turns).0.is_multiple_of(4) {
            self.prints[place] = print;
        }
    }
}
