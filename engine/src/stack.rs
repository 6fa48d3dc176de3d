//! The tiers of a shard as one: it sends each operation to the topmost, in chunks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use embank_api::request::{Import, Lookup, Update, Write};
use embank_api::split::Distinct;
use embank_api::status::CacheStats;
use embank_api::{Code, Result};
use pulp::Simd;

use crate::ShardConfig;
use crate::gpu::GpuTier;
use crate::host::Host;
use crate::maths::{Gradients, Step, with_simd};
use crate::memory::Change;
use crate::store::Store;

pub struct Stack {
    pub gpu: Option<GpuTier>,
    pub host: Host,
}

/// A write with its repeated ids merged. That needs no lock, so writers do it side by side.
pub enum Prepared<'a> {
    Put(Vec<i64>, Overwrite<'a>),
    Update(Descend<'a>),
    /// The GPU merges repeats itself.
    GpuUpdate(&'a Update<'a>, Step),
    Delete(Vec<i64>),
}

pub struct Overwrite<'a> {
    /// For each distinct id, the row of its last repeat.
    rows: Vec<u32>,
    values: &'a [f32],
    /// Empty if the optimiser starts afresh.
    state: &'a [f32],
}

impl Change for Overwrite<'_> {
    const READS_ROW: bool = false;

    #[inline(always)]
    fn apply<S: Simd>(&self, _: S, position: usize, weights: &mut [f32], state: &mut [f32], _: &mut [f32]) {
        weights
            .copy_from_slice(&self.values[self.rows[position] as usize * weights.len()..][..weights.len()]);
        match self.state {
            [] => state.fill(0.0),
            all => state.copy_from_slice(&all[self.rows[position] as usize * state.len()..][..state.len()]),
        }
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
        let host = Host::new(config, store, rows)?;
        let Some(spec) = &config.table.spec.caches.gpu else { return Ok(Self { gpu: None, host }) };
        let gpu = match GpuTier::open(spec, &host) {
            Ok(gpu) => Some(gpu),
            Err(error) if error.code == Code::InvalidConfig => return Err(error.within("spec.caches.gpu")),
            Err(error) if spec.optional => {
                tracing::warn!("shard {} runs without its GPU cache: {error}", config.shard);
                None
            }
            Err(error) => {
                let advice = "set optional: true to run without it";
                return Err(Code::InvalidConfig.error(format!("spec.caches.gpu: {error}; {advice}")));
            }
        };
        Ok(Self { gpu, host })
    }

    pub fn lookup(&self, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        match &self.gpu {
            Some(gpu) => gpu.lookup(&self.host, lookup, out),
            None => self.host.lookup(lookup, out),
        }
    }

    pub fn prefetch(&self, ids: &[i64]) -> Result<()> {
        let host = &self.host;
        if let Some(gpu) = &self.gpu {
            return gpu.prefetch(host, ids);
        }
        ids.chunks(host.chunk_rows).try_for_each(|ids| host.load(ids))
    }

    pub fn prepare<'a>(&self, write: &'a Write, step: Step) -> Prepared<'a> {
        match write {
            Write::Put { ids, values } | Write::Import(Import { ids, values, .. }) => {
                let Distinct { ids, index_of } = Distinct::of(ids);
                let mut rows = vec![0; ids.len()];
                (0..).zip(index_of).for_each(|(row, index)| rows[index as usize] = row);
                let state = if let Write::Import(import) = write { &import.state[..] } else { &[] };
                Prepared::Put(ids, Overwrite { rows, values, state })
            }
            Write::Update(update) if self.gpu.as_ref().is_some_and(|gpu| gpu.fits(update)) => {
                Prepared::GpuUpdate(update, step)
            }
            Write::Update(update) => Prepared::Update(Descend { gradients: Gradients::group(update), step }),
            Write::Delete { ids } => Prepared::Delete(Distinct::of(ids).ids),
        }
    }

    /// One thread at a time. After a failure the write may be partly applied.
    pub fn apply(&self, write: &Prepared) -> Result<()> {
        let host = &self.host;
        match (write, &self.gpu) {
            (Prepared::Put(ids, put), _) => self.on_host(ids, |range| host.change(ids, range, put)),
            (Prepared::Delete(ids), _) => self.on_host(ids, |range| host.delete(&ids[range])),
            (Prepared::Update(update), Some(gpu)) => self.update_in_pieces(gpu, update),
            (Prepared::Update(update), None) => {
                let ids = &update.gradients.ids;
                self.on_host(ids, |range| host.change(ids, range, update))
            }
            (Prepared::GpuUpdate(update, step), gpu) => {
                gpu.iter().try_for_each(|gpu| gpu.update(host, update, *step))
            }
        }
    }

    fn on_host(&self, ids: &[i64], apply: impl Fn(Range<usize>) -> Result<()>) -> Result<()> {
        let host = &self.host;
        let chunk_rows = self.gpu.iter().map(GpuTier::stage_rows).fold(host.chunk_rows, usize::min);
        for range in chunks(ids.len(), chunk_rows) {
            host.wait_for_room();
            match &self.gpu {
                Some(gpu) => gpu.bypass(host, &ids[range.clone()], || apply(range))?,
                None => apply(range)?,
            }
        }
        Ok(())
    }

    /// An update too large for the GPU's scratch space is summed by id here, and so can be split.
    fn update_in_pieces(&self, gpu: &GpuTier, update: &Descend) -> Result<()> {
        let (Descend { gradients, step }, dimension) = (update, self.host.shape.dimension);
        let (mut sums, mut scratch) = (Vec::new(), vec![0.0; dimension]);
        for range in chunks(gradients.ids.len(), gpu.stage_rows()) {
            sums.clear();
            with_simd!(|simd| for index in range.clone() {
                sums.extend_from_slice(gradients.sum(simd, index, &mut scratch));
            });
            let piece =
                Update { ids: gradients.ids[range].into(), gradients: sums[..].into(), ..Update::default() };
            gpu.update(&self.host, &piece, *step)?;
        }
        Ok(())
    }

    /// Fixes the contents of a cut, and gives its number of rows. No write is under way.
    pub fn begin_cut(&self) -> u64 {
        self.gpu.as_ref().map_or_else(|| self.host.begin_cut(), |gpu| gpu.begin_cut(&self.host))
    }

    /// Makes `folder` a copy of the store as of the cut. It may be called again after a failure.
    pub fn finish_cut(&self, folder: &Path) -> Result<()> {
        self.gpu.iter().try_for_each(|gpu| gpu.sweep(&self.host))?;
        self.host.finish_cut(folder)
    }

    pub fn device(&self) -> String {
        self.gpu.as_ref().map_or("cpu", |gpu| &gpu.name).into()
    }

    pub fn stats(&self) -> BTreeMap<String, CacheStats> {
        let gpu = self.gpu.iter().map(|gpu| ("gpu".into(), gpu.stats()));
        gpu.chain([("memory".into(), self.host.stats())]).collect()
    }
}

fn chunks(len: usize, chunk_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(chunk_len).map(move |start| start..len.min(start + chunk_len))
}
