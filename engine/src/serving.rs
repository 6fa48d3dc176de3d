//! A read-only shard over the files of a checkpoint, with the tiers of any other.
//!
//! It changes and copies no file, so opening one takes no time in proportion to the table unless a
//! tier holds all of it. Rows lose their optimiser state and take the table's dtype on their way up
//! from the store, so every tier gives the same numbers.

use std::path::{Path, PathBuf};

use embank_api::key::{Key, shard_range};
use embank_api::plan::Plan;
use embank_api::request::Lookup;
use embank_api::spec::Policy;
use embank_api::status::ShardStatus;
use embank_api::{Code, Result, ensure};
use parking_lot::Mutex;

use crate::ShardConfig;
use crate::config::Shape;
use crate::disk::SnapshotReader;
use crate::running::Running;
use crate::stack::Stack;
use crate::store::{Keys, Store};

/// One version of one shard of a table with `follow`. Every method blocks, and may be called from
/// many threads.
pub struct ServingShard {
    running: Running,
    shares: Vec<Share>,
    counted: Mutex<Option<u64>>,
}

/// What the shard takes of one of the checkpoint's.
struct Share {
    keys: Keys,
    /// The keys and the rows of that whole shard.
    of_keys: Keys,
    of_rows: u64,
}

impl Share {
    fn estimate(&self) -> u64 {
        let len = |keys: &Keys| u128::from(keys.end().0 - keys.start().0) + 1;
        (u128::from(self.of_rows) * len(&self.keys) / len(&self.of_keys)) as u64
    }

    fn count(&self, store: &Store) -> Result<u64> {
        if self.keys == self.of_keys { Ok(self.of_rows) } else { store.count(&self.keys) }
    }
}

impl ServingShard {
    /// `parts` are the folders of the checkpoint's shards whose keys overlap this one's, and may be
    /// removed once it returns. The caches start with the ids that are in those of `previous`.
    pub fn open(config: ShardConfig, parts: &[PathBuf], previous: Option<&Self>) -> Result<Self> {
        config.validate()?;
        let (spec, shard) = (&config.table.spec, config.shard);
        ensure!(spec.follow.is_some(), InvalidConfig, "a serving shard needs spec.follow");
        let summaries = parts.iter().map(|part| Ok((SnapshotReader::summary(part)?, part)));
        let summaries = summaries.collect::<Result<Vec<_>>>()?;
        let Some((first, _)) = summaries.first() else {
            return Err(Code::InvalidConfig.error(format!("shard {shard} was given no part of a checkpoint")));
        };
        let (stored, wanted) = (first.layout.dimension, spec.dimension);
        ensure!(
            stored == wanted,
            InvalidConfig,
            "the checkpoint has dimension {stored}, but the table has {wanted}"
        );

        let own = shard_range(shard, spec.shards);
        let (mut shares, mut folders) = (Vec::new(), Vec::<(Key, &Path)>::new());
        for number in own.start().shard(first.shards)..=own.end().shard(first.shards) {
            let found = summaries.iter().find(|(summary, _)| {
                (summary.shard, summary.shards, summary.layout) == (number, first.shards, first.layout)
            });
            let Some((summary, folder)) = found else {
                let lack = format!("shard {shard} lacks part {number} of the checkpoint's {}", first.shards);
                return Err(Code::InvalidConfig.error(lack));
            };
            let of_keys = shard_range(number, first.shards);
            let keys = *own.start().max(of_keys.start())..=*own.end().min(of_keys.end());
            folders.push((*of_keys.end(), folder));
            shares.push(Share { keys, of_keys, of_rows: summary.rows });
        }

        let (plan, caches) = (Plan::of(spec)?, &spec.caches);
        let shapes = [&first.layout, &spec.layout()].map(Shape::of);
        let store = Store::open_parts(&folders, shapes, plan.store_cache_bytes, caches.store.direct_io)?;
        // The tiers need the true count only if one of them may hold every row.
        let estimate: u64 = shares.iter().map(Share::estimate).sum();
        let policies = [
            caches.gpu.as_ref().map(|gpu| gpu.policy),
            Some(caches.memory.policy),
            caches.ssd.as_ref().map(|ssd| ssd.policy),
        ];
        let may_fit =
            estimate <= plan.memory_rows + plan.memory_rows / 8 || policies.contains(&Some(Policy::Full));
        let counted = may_fit.then(|| count(&shares, &store)).transpose()?;

        let stack = Stack::new(&config, &plan, &first.layout, store, counted.unwrap_or(estimate))?;
        let running = Running::start(stack, &config)?;
        previous.iter().try_for_each(|previous| running.stack.warm_like(&previous.running.stack))?;
        Ok(Self { running, shares, counted: Mutex::new(counted) })
    }

    /// Fills `out`, which has room for exactly [`Lookup::result_rows`] rows.
    pub fn lookup(&self, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        self.running.stack.lookup(lookup, out)
    }

    /// Starts loading rows into the caches, and returns at once.
    pub fn prefetch(&self, ids: &[i64]) -> Result<()> {
        self.running.prefetch(ids)
    }

    /// Fails once the shard must be opened again to go on.
    pub fn check_sound(&self) -> Result<()> {
        self.running.stack.check_sound()
    }

    /// Exact. The first call may have to read the rows, if the table's shards aren't the checkpoint's.
    pub fn rows(&self) -> Result<u64> {
        let counted = *self.counted.lock();
        let rows = counted.map_or_else(|| count(&self.shares, &self.running.stack.host.store), Ok)?;
        Ok(*self.counted.lock().insert(rows))
    }

    /// Its `rows` may be an estimate until [`Self::rows`] has been called.
    pub fn status(&self) -> ShardStatus {
        let status = self.running.stack.status();
        ShardStatus { rows: self.counted.lock().unwrap_or(status.rows), ..status }
    }
}

fn count(shares: &[Share], store: &Store) -> Result<u64> {
    shares.iter().map(|share| share.count(store)).sum()
}
