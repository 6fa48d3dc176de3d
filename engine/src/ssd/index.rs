//! Finds an id's slot in the file, in 6.4 bytes a row. It keeps a short tag instead of the id, so it
//! may point at another id's record, and removing an id may remove another. Both only cost a hit.

use bytemuck::{Pod, Zeroable};
use embank_api::Result;
use embank_api::key::{Key, scale};
use embank_api::plan::{BUCKET_BYTES, SsdLayout};

use crate::slab::{Slab, prefetch_line};

const LANES: usize = 12;

/// An entry has 40 bits: the slot, and a tag in all those that the slot leaves.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    words: [u32; LANES],
    tags: [u8; LANES],
    /// A bit for each lane in both.
    used: u16,
    referenced: u16,
}

#[derive(Clone, Copy)]
pub struct Entry {
    bucket: usize,
    lane: usize,
}

/// An id's two buckets, the low byte of its tag, and the rest where it stands in a word.
struct Probe([usize; 2], u8, u32);

pub struct Index {
    buckets: Slab<Bucket>,
    salt: u64,
    slot_mask: u32,
    len: u64,
}

impl Index {
    pub fn new(layout: &SsdLayout, salt: u64) -> Result<Self> {
        let slot_mask = ((layout.segments() * layout.segment_rows()).next_power_of_two() - 1) as u32;
        Ok(Self {
            buckets: Slab::zeroed((layout.index_bytes() / BUCKET_BYTES) as usize)?,
            salt,
            slot_mask,
            len: 0,
        })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.buckets)
    }

    /// Lets `read` overwrite the whole index, and keeps the result if it answers true.
    pub fn load(mut self, read: impl FnOnce(&mut [u8]) -> bool) -> Option<Self> {
        read(bytemuck::cast_slice_mut(&mut self.buckets)).then(|| Self {
            len: self.buckets.iter().map(|bucket| u64::from(bucket.used.count_ones())).sum(),
            ..self
        })
    }

    fn probe(&self, id: i64) -> Probe {
        let first = Key::of(id ^ self.salt as i64).0;
        let second = Key::of(first as i64).0;
        Probe(
            [first, second].map(|hash| scale(hash, self.buckets.len())),
            first as u8,
            second as u32 & !self.slot_mask,
        )
    }

    pub fn expect(&self, id: i64) {
        self.probe(id).0.into_iter().for_each(|bucket| prefetch_line(&self.buckets[bucket]));
    }

    /// The entries that may be this id's.
    pub fn matches(&self, id: i64) -> impl Iterator<Item = Entry> {
        let Probe(buckets, tag, rest) = self.probe(id);
        buckets.into_iter().flat_map(move |at| {
            let bucket = &self.buckets[at];
            let is_match = move |&lane: &usize| {
                bucket.tags[lane] == tag
                    && bucket.words[lane] & !self.slot_mask == rest
                    && bucket.used >> lane & 1 != 0
            };
            (0..LANES).filter(is_match).map(move |lane| Entry { bucket: at, lane })
        })
    }

    pub fn slot(&self, entry: Entry) -> u64 {
        (self.buckets[entry.bucket].words[entry.lane] & self.slot_mask).into()
    }

    pub fn is_referenced(&self, entry: Entry) -> bool {
        self.buckets[entry.bucket].referenced >> entry.lane & 1 != 0
    }

    pub fn reference(&mut self, entry: Entry) {
        self.buckets[entry.bucket].referenced |= 1 << entry.lane;
    }

    pub fn remove(&mut self, entry: Entry) {
        self.buckets[entry.bucket].used &= !(1 << entry.lane);
        self.buckets[entry.bucket].referenced &= !(1 << entry.lane);
        self.len -= 1;
    }

    /// Removes every entry that may be this id's. If there was one, tells whether it was referenced.
    pub fn forget(&mut self, id: i64) -> Option<bool> {
        let mut referenced = None;
        while let Some(entry) = { self.matches(id).next() } {
            referenced = Some(self.is_referenced(entry));
            self.remove(entry);
        }
        referenced
    }

    /// Adds nothing if both of the id's buckets are full.
    pub fn insert(&mut self, id: i64, slot: u64) -> Option<Entry> {
        let Probe(buckets, tag, rest) = self.probe(id);
        let at = buckets.into_iter().min_by_key(|&at| self.buckets[at].used.count_ones())?;
        let bucket = &mut self.buckets[at];
        let lane = Some(bucket.used.trailing_ones() as usize).filter(|&lane| lane < LANES)?;
        (bucket.tags[lane], bucket.words[lane]) = (tag, rest | slot as u32);
        bucket.used |= 1 << lane;
        self.len += 1;
        Some(Entry { bucket: at, lane })
    }

    /// Goes through the whole index.
    pub fn retain(&mut self, keep: impl Fn(u64) -> bool) {
        for entry in
            (0..self.buckets.len()).flat_map(|bucket| (0..LANES).map(move |lane| Entry { bucket, lane }))
        {
            if self.buckets[entry.bucket].used >> entry.lane & 1 != 0 && !keep(self.slot(entry)) {
                self.remove(entry);
            }
        }
    }
}
