//! Counts the updates of ids that have no row yet, in a fixed amount of memory.
//!
//! Unlike a sketch, it never takes one id for another, so none is admitted early. When it is short of
//! room it forgets ids instead, and those start again from zero.

use embank_api::Result;
use embank_api::key::{Key, scale};
use embank_api::spec::Admission;
use foldhash::HashSet;

use crate::slab::Slab;

/// One cache line.
const BUCKET_LEN: usize = 8;
const COUNT_BITS: u32 = u8::BITS;

pub struct Counts {
    /// An entry is all of an id's hash but the top byte, and then its count. The bucket fixes that
    /// byte, since there are at least 256. In a bucket the id seen last comes first, and zeros last.
    entries: Slab<u64>,
    min_updates: u8,
}

impl Counts {
    pub fn new(spec: &Admission) -> Result<Self> {
        let buckets = spec.bytes() as usize / size_of::<[u64; BUCKET_LEN]>();
        Ok(Self { entries: Slab::zeroed(buckets * BUCKET_LEN)?, min_updates: spec.min_updates as u8 })
    }

    /// Where the id's bucket starts, its place there if it has one, and its entry with this update counted.
    fn find(&self, id: i64) -> (usize, Option<usize>, u64) {
        // Mixed twice, since a shard's keys share their top bits.
        let hash = Key::of(Key::of(id).0 as i64).0;
        let start = scale(hash, self.entries.len() / BUCKET_LEN) * BUCKET_LEN;
        let (bucket, uncounted) = (&self.entries[start..][..BUCKET_LEN], hash << COUNT_BITS);
        let place = bucket.iter().position(|&entry| entry != 0 && (entry ^ uncounted) >> COUNT_BITS == 0);
        (start, place, place.map_or(uncounted, |place| bucket[place]) + 1)
    }

    /// Those of an update's distinct ids without a row that it must leave so.
    pub fn refused(&self, absent: &[i64]) -> HashSet<i64> {
        absent.iter().copied().filter(|&id| (self.find(id).2 as u8) < self.min_updates).collect()
    }

    /// Counts the update for the ids that it refused, and forgets those that it admitted.
    pub fn count(&mut self, absent: &[i64], refused: &HashSet<i64>) {
        for &id in absent {
            let (start, place, entry) = self.find(id);
            let bucket = &mut self.entries[start..][..BUCKET_LEN];
            if refused.contains(&id) {
                bucket[..=place.unwrap_or(BUCKET_LEN - 1)].rotate_right(1);
                bucket[0] = entry;
            } else if let Some(place) = place {
                bucket[place] = 0;
                bucket[place..].rotate_left(1);
            }
        }
    }
}
