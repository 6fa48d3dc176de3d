//! A Bloom filter of every key in a store that began empty, for as long as it has room for them.
//!
//! While a table is first loaded or trained most ids are new, and asking RocksDB about one takes
//! longer than storing it.

use embank_api::Result;
use embank_api::key::{Key, scale};

use crate::slab::Slab;

/// One key in twenty is then taken for a stored one.
const KEYS_PER_WORD: usize = 8;

pub struct Sieve {
    words: Slab<u64>,
    shards: u64,
    room: usize,
}

impl Sieve {
    pub fn new(bytes: u64, shards: u32) -> Result<Self> {
        let len = bytes as usize / size_of::<u64>();
        Ok(Self { words: Slab::zeroed(len)?, shards: shards.into(), room: len * KEYS_PER_WORD })
    }

    /// Words are in the order of the shard's keys, so sorted keys pass through them once.
    fn word_and_bits(&self, key: Key) -> (usize, u64) {
        let bits = (0..4).fold(0, |bits, part| bits | 1 << (key.0 >> (6 * part) & 63));
        (scale(key.0.wrapping_mul(self.shards), self.words.len()), bits)
    }

    pub fn may_have(&self, key: Key) -> bool {
        let (word, bits) = self.word_and_bits(key);
        self.words[word] & bits == bits
    }

    /// Tells whether it is still worth keeping.
    pub fn add(&mut self, ids: impl Iterator<Item = i64>) -> bool {
        for id in ids {
            let (word, bits) = self.word_and_bits(Key::of(id));
            self.room = self.room.saturating_sub(usize::from(self.words[word] & bits != bits));
            self.words[word] |= bits;
        }
        self.room > 0
    }
}
