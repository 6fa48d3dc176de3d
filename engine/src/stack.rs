//! The tiers of a shard as one: it sends each operation to the topmost, in chunks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use embank_api::Result;
use embank_api::request::{Lookup, Write};
use embank_api::split::Distinct;
use embank_api::status::CacheStats;
use pulp::Simd;

use crate::ShardConfig;
use crate::host::Host;
use crate::maths::{Gradients, Step};
use crate::memory::Change;
use crate::store::Store;

pub struct Stack {
    pub host: Host,
}

/// A write with its repeated ids merged. That needs no lock, so writers do it side by side.
pub enum Prepared<'a> {
    Put(Vec<i64>, Overwrite<'a>),
    Update(Descend<'a>),
    Delete(Vec<i64>),
}

pub struct Overwrite<'a> {
    /// For each distinct id, the row of its last repeat.
    rows: Vec<u32>,
    values: &'a [f32],
}

impl Change for Overwrite<'_> {
    const READS_ROW: bool = false;

    #[inline(always)]
    fn apply<S: Simd>(&self, _: S, position: usize, weights: &mut [f32], state: &mut [f32], _: &mut [f32]) {
        weights
            .copy_from_slice(&self.values[self.rows[position] as usize * weights.len()..][..weights.len()]);
        state.fill(0.0);
    }
}

pub struct Descend<'a> {
    gradients: Gradients<'a>,
    step: Step,
}

impl Change for Descend<'_> {
    const READS_ROW: bool = true;

    #[inline(always)]
    fn apply<S: Simd>(
        &self,
        simd: S,
        position: usize,
        weights: &mut [f32],
        state: &mut [f32],
        scratch: &mut [f32],
    ) {
        self.step.apply(simd, self.gradients.sum(simd, position, scratch), weights, state);
    }
}

impl Stack {
    pub fn new(config: &ShardConfig, store: Store, rows: u64) -> Result<Self> {
        Ok(Self { host: Host::new(config, store, rows)? })
    }

    pub fn lookup(&self, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        self.host.lookup(lookup, out)
    }

    pub fn prefetch(&self, ids: &[i64]) -> Result<()> {
        let mut scratch = vec![0.0; ids.len().min(self.host.chunk_rows) * self.host.shape.dimension];
        for ids in ids.chunks(self.host.chunk_rows) {
            self.lookup(&Lookup::of(ids), &mut scratch[..ids.len() * self.host.shape.dimension])?;
        }
        Ok(())
    }

    pub fn prepare<'a>(&self, write: &'a Write, step: Step) -> Prepared<'a> {
        match write {
            Write::Put { ids, values } => {
                let Distinct { ids, index_of } = Distinct::of(ids);
                let mut rows = vec![0; ids.len()];
                (0..).zip(index_of).for_each(|(row, index)| rows[index as usize] = row);
                Prepared::Put(ids, Overwrite { rows, values })
            }
            Write::Update(update) => Prepared::Update(Descend { gradients: Gradients::group(update), step }),
            Write::Delete { ids } => Prepared::Delete(Distinct::of(ids).ids),
        }
    }

    /// One thread at a time. After a failure the write may be partly applied.
    pub fn apply(&self, write: &Prepared) -> Result<()> {
        let host = &self.host;
        match write {
            Prepared::Put(ids, put) => self.on_host(ids, |range| host.change(ids, range, put)),
            Prepared::Update(update) => {
                let ids = &update.gradients.ids;
                self.on_host(ids, |range| host.change(ids, range, update))
            }
            Prepared::Delete(ids) => self.on_host(ids, |range| host.delete(&ids[range])),
        }
    }

    fn on_host(&self, ids: &[i64], apply: impl Fn(Range<usize>) -> Result<()>) -> Result<()> {
        for start in (0..ids.len()).step_by(self.host.chunk_rows) {
            self.host.wait_for_room();
            apply(start..ids.len().min(start + self.host.chunk_rows))?;
        }
        Ok(())
    }

    /// Fixes the contents of a cut, and gives its number of rows. No write is under way.
    pub fn begin_cut(&self) -> u64 {
        self.host.begin_cut()
    }

    /// Makes `folder` a copy of the store as of the cut. It may be called again after a failure.
    pub fn finish_cut(&self, folder: &Path) -> Result<()> {
        self.host.finish_cut(folder)
    }

    pub fn device(&self) -> String {
        "cpu".into()
    }

    pub fn stats(&self) -> BTreeMap<String, CacheStats> {
        [("memory".into(), self.host.stats())].into()
    }
}
