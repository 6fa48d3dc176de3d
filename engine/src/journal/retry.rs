//! The idempotency keys of recent writes.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use embank_api::{Result, ensure};

use super::entry::fingerprint;
use crate::durable;

/// The hash of a client's key.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct RetryKey([u8; 16]);

impl RetryKey {
    pub fn of(text: &str) -> Self {
        Self(*blake3::hash(text.as_bytes()).as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    pub key: RetryKey,
    fingerprint: u64,
}

pub struct RetryKeys {
    limit: usize,
    fingerprints: foldhash::HashMap<RetryKey, u64>,
    oldest_first: VecDeque<(Instant, RetryKey)>,
}

impl RetryKeys {
    /// Ten minutes are promised.
    pub const LIFETIME: Duration = Duration::from_secs(11 * 60);

    /// Loaded keys start their lifetime again, so no clock is stored or trusted.
    pub fn load(path: &Path, limit: usize, now: Instant) -> Result<Self> {
        let mut keys = Self { limit, fingerprints: Default::default(), oldest_first: VecDeque::new() };
        for record in Self::read::<Record>(path)? {
            keys.insert(record.key, record.fingerprint, now);
        }
        Ok(keys)
    }

    pub fn read<R: Pod>(path: &Path) -> Result<Vec<R>> {
        let bytes = durable::at(path, std::fs::read(path))?;
        let (records, checksum) = bytes.split_at(bytes.len().saturating_sub(size_of::<u64>()));
        ensure!(
            checksum == fingerprint([records]).to_le_bytes(),
            Corrupt,
            "{} fails its checksum",
            path.display()
        );
        Ok(bytemuck::pod_collect_to_vec(records))
    }

    pub fn save(path: &Path, records: &[Record]) -> Result<()> {
        Self::write(path, records)
    }

    pub fn write<R: Pod>(path: &Path, records: &[R]) -> Result<()> {
        let bytes = bytemuck::cast_slice(records);
        durable::write(path, &[bytes, &fingerprint([bytes]).to_le_bytes()].concat())
    }

    pub fn records(&mut self, now: Instant) -> Vec<Record> {
        self.expire(now);
        self.fingerprints.iter().map(|(&key, &fingerprint)| Record { key, fingerprint }).collect()
    }

    /// Whether this write was already applied. If not, there is room to [`insert`](Self::insert) it.
    pub fn is_repeat(&mut self, key: RetryKey, fingerprint: u64, now: Instant) -> Result<bool> {
        self.expire(now);
        if let Some(&first) = self.fingerprints.get(&key) {
            ensure!(first == fingerprint, KeyReused, "this idempotency key was used for a different write");
            return Ok(true);
        }
        let limit = self.limit;
        ensure!(
            self.fingerprints.len() < limit,
            Busy,
            "the shard holds {limit} idempotency keys; send larger batches"
        );
        Ok(false)
    }

    pub fn insert(&mut self, key: RetryKey, fingerprint: u64, now: Instant) {
        if self.fingerprints.insert(key, fingerprint).is_none() {
            self.oldest_first.push_back((now, key));
        }
    }

    pub fn renew(&mut self, now: Instant) {
        self.oldest_first.iter_mut().for_each(|(seen, _)| *seen = now);
    }

    fn expire(&mut self, now: Instant) {
        while let Some((_, key)) =
            self.oldest_first.pop_front_if(|(seen, _)| now.duration_since(*seen) > Self::LIFETIME)
        {
            self.fingerprints.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use embank_api::Code;

    use super::*;

    #[test]
    fn keys_last_ten_minutes_and_then_make_room() {
        let start = Instant::now();
        let after = |minutes: u64| start + Duration::from_secs(60 * minutes);
        let mut keys =
            RetryKeys { limit: 1, fingerprints: Default::default(), oldest_first: VecDeque::new() };
        let (first, second) = (RetryKey::of("a"), RetryKey::of("b"));
        keys.insert(first, 1, start);
        assert_eq!(keys.is_repeat(first, 1, after(10)), Ok(true));
        assert_eq!(keys.is_repeat(first, 2, after(10)).unwrap_err().code, Code::KeyReused);
        assert_eq!(keys.is_repeat(second, 1, after(10)).unwrap_err().code, Code::Busy);
        assert_eq!(keys.is_repeat(second, 1, after(12)), Ok(false));
    }
}
