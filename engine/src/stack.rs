//! The tiers of a shard as one: it sends each operation to the topmost, in chunks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use embank_api::key::Key;
use embank_api::plan::Plan;
use embank_api::request::{Import, Lookup, Update, Write};
use embank_api::spec::{Policy, RowLayout};
use embank_api::split::Distinct;
use embank_api::status::ShardStatus;
use embank_api::{Code, Result, ensure};

use crate::changes::{Descend, Overwrite};
use crate::gpu::GpuTier;
use crate::host::Host;
use crate::import::Bulk;
use crate::maths::{Gradients, Step, with_simd};
use crate::store::Store;
use crate::{Folder, ShardConfig};

pub struct Stack {
    pub gpu: Option<GpuTier>,
    pub host: Host,
    shard: u32,
    shards: u32,
    /// The smallest tier with policy `full`, and its rows.
    limit: Option<(&'static str, u64)>,
    bulk_bytes: usize,
    /// In files that the journal has pinned since the last cut.
    pub imported_bytes: AtomicU64,
    /// How often a row was changed since then.
    pub changes: AtomicU64,
    /// What the start found out about IO, in words.
    pub paths: BTreeMap<String, String>,
}

/// A write with its repeated ids merged. That needs no lock, so writers do it side by side.
pub enum Prepared<'a> {
    Put(Vec<i64>, Overwrite<'a>),
    Update(Descend<'a>),
    /// The GPU merges repeats itself.
    GpuUpdate(&'a Update<'a>, Step),
    Delete(Vec<i64>),
    /// With how many rows it creates, once [`Stack::admit`] has found that out.
    Bulk(Bulk<'a>, usize),
}

fn open_gpu(config: &ShardConfig, host: &Host) -> Result<Option<GpuTier>> {
    let Some(spec) = &config.table.spec.caches.gpu else { return Ok(None) };
    match GpuTier::open(spec, host) {
        Ok(gpu) => Ok(Some(gpu)),
        Err(error) if error.code == Code::InvalidConfig => Err(error.within("spec.caches.gpu")),
        Err(error) if spec.optional => {
            tracing::warn!("shard {} runs without its GPU cache: {error}", config.shard);
            Ok(None)
        }
        Err(error) => {
            let advice = "set optional: true to run without it";
            Err(Code::InvalidConfig.error(format!("spec.caches.gpu: {error}; {advice}")))
        }
    }
}

impl Stack {
    /// `stored` is the layout of the store's rows.
    pub fn new(
        config: &ShardConfig,
        plan: &Plan,
        stored: &RowLayout,
        store: Store,
        rows: u64,
    ) -> Result<Self> {
        let paths = [("store".into(), store.path.clone())].into();
        let host = Host::new(config, plan, stored, store, rows)?;
        let (gpu, caches) = (open_gpu(config, &host)?, &config.table.spec.caches);
        let limits = [
            gpu.as_ref().filter(|gpu| gpu.is_full_policy).map(|gpu| ("gpu", gpu.capacity() as u64)),
            (caches.memory.policy == Policy::Full).then_some(("memory", plan.memory_rows)),
            caches
                .ssd
                .as_ref()
                .filter(|ssd| ssd.policy == Policy::Full)
                .and(plan.ssd)
                .map(|ssd| ("ssd", ssd.capacity)),
        ];
        let limit = limits.into_iter().flatten().min_by_key(|limit| limit.1);
        let mut stack = Self {
            gpu,
            host,
            shard: config.shard,
            shards: config.table.spec.shards,
            limit,
            bulk_bytes: config.tuning.bulk_bytes,
            imported_bytes: 0.into(),
            changes: 0.into(),
            paths,
        };
        stack.check_fits()?;
        stack.warm_up(config, plan).map(|()| stack)
    }

    /// Fails if a tier that must hold the whole shard can't.
    pub fn check_fits(&self) -> Result<()> {
        let (rows, (tier, limit)) = (self.host.rows(), self.limit.unwrap_or(("", u64::MAX)));
        ensure!(
            rows <= limit,
            InvalidConfig,
            "spec.caches.{tier} has policy full and holds {limit} rows, but the shard has {rows}"
        );
        Ok(())
    }

    /// How many more rows the shard may get.
    pub fn room(&self) -> u64 {
        self.limit.map_or(u64::MAX, |(_, limit)| limit.saturating_sub(self.host.rows()))
    }

    pub fn check_owned(&self, ids: &[i64]) -> Result<()> {
        let Self { shard, shards, .. } = *self;
        match (shards > 1).then(|| ids.iter().find(|&&id| Key::of(id).shard(shards) != shard)).flatten() {
            Some(id) => {
                Err(Code::WrongShard.error(format!("id {id} doesn't belong to shard {shard} of {shards}")))
            }
            None => Ok(()),
        }
    }

    pub fn check_sound(&self) -> Result<()> {
        self.gpu.iter().try_for_each(GpuTier::check_sound)
    }

    pub fn lookup(&self, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        lookup.validate()?;
        self.check_owned(&lookup.ids)?;
        let (expected, given) = (lookup.result_rows() * self.host.shape.dimension, out.len());
        ensure!(given == expected, InvalidRequest, "the result has {expected} numbers, not {given}");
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

    pub fn prepare<'a>(&self, write: &'a Write, step: Step, may_be_bulk: bool) -> Result<Prepared<'a>> {
        let shape = self.host.shape;
        Ok(match write {
            // A tier with policy full has to get the rows too.
            Write::Import(import)
                if may_be_bulk
                    && import.ids.len() * shape.bytes() >= self.bulk_bytes
                    && self.limit.is_none() =>
            {
                Prepared::Bulk(self.write_bulk(import)?, 0)
            }
            Write::Put { ids, values } | Write::Import(Import { ids, values, .. }) => {
                let Distinct { ids, index_of } = Distinct::of(ids);
                let mut rows = vec![0; ids.len()];
                (0..).zip(index_of).for_each(|(row, index)| rows[index as usize] = row);
                let state = if let Write::Import(import) = write { &import.state[..] } else { &[] };
                Prepared::Put(ids, Overwrite { shape, rows, values, state })
            }
            Write::Update(update) if self.gpu.as_ref().is_some_and(|gpu| gpu.fits(update)) => {
                Prepared::GpuUpdate(update, step)
            }
            Write::Update(update) => {
                Prepared::Update(Descend { shape, gradients: Gradients::group(update), step })
            }
            Write::Delete { ids } => Prepared::Delete(Distinct::of(ids).ids),
        })
    }

    /// The last step at which a write can be refused. The caller is the only writer.
    pub fn admit(&self, write: &mut Prepared) -> Result<()> {
        let ids: &[i64] = match write {
            Prepared::Bulk(bulk, created) => return self.make_way(bulk).map(|count| *created = count),
            Prepared::Delete(_) => return Ok(()),
            Prepared::Put(ids, _) => ids,
            Prepared::Update(update) => &update.gradients.ids,
            Prepared::GpuUpdate(update, _) => &update.ids,
        };
        let Some((tier, limit)) = self.limit.filter(|_| ids.len() as u64 > self.room()) else {
            return Ok(());
        };
        let rows = self.host.rows() + self.absent(ids)?.len() as u64;
        ensure!(
            rows <= limit,
            TooLarge,
            "the write would give the shard {rows} rows, but spec.caches.{tier} has policy full and holds {limit}"
        );
        Ok(())
    }

    /// The distinct ids among these that have no row. The caller is the only writer.
    pub fn absent(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let mut absent = Vec::new();
        for ids in Distinct::of(ids).ids.chunks(self.chunk_rows()) {
            absent.extend(match &self.gpu {
                Some(gpu) => gpu.absent(&self.host, ids)?,
                None => self.host.absent(ids)?,
            });
        }
        Ok(absent)
    }

    /// Those of these distinct ids whose newest value is the store's. They all leave the GPU tier,
    /// which can't be asked otherwise. The caller is the only writer.
    pub fn without_newer_copies(&self, ids: &[i64]) -> Result<Vec<i64>> {
        self.host.wait_for_room();
        self.release_from_gpu(ids).map(|()| self.host.without_newer_copies(ids))
    }

    pub fn release_from_gpu(&self, ids: &[i64]) -> Result<()> {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        ids.chunks(gpu.stage_rows()).try_for_each(|ids| gpu.bypass(&self.host, ids, || Ok(())))
    }

    /// Gives a GPU tier that holds the whole shard those of these rows that it let go.
    pub fn refill_gpu(&self, ids: &[i64]) -> Result<()> {
        self.gpu.iter().filter(|gpu| gpu.is_full_policy).try_for_each(|gpu| gpu.prefetch(&self.host, ids))
    }

    fn chunk_rows(&self) -> usize {
        self.gpu.iter().map(GpuTier::stage_rows).fold(self.host.chunk_rows, usize::min)
    }

    /// One thread at a time. After a failure the write may be partly applied.
    pub fn apply(&self, write: &Prepared, folder: &Folder) -> Result<()> {
        let host = &self.host;
        match (write, &self.gpu) {
            (Prepared::Put(ids, put), _) => {
                self.on_host(ids, |range| host.change(ids, range, put))?;
                self.refill_gpu(ids)
            }
            (Prepared::Bulk(bulk, created), _) => self.apply_bulk(bulk, *created, folder),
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
        for range in chunks(ids.len(), self.chunk_rows()) {
            self.changes.fetch_add(range.len() as u64, Relaxed);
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
        let (Descend { gradients, step, .. }, dimension) = (update, self.host.shape.dimension);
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
        self.imported_bytes.store(0, Relaxed);
        self.changes.store(0, Relaxed);
        self.gpu.as_ref().map_or_else(|| self.host.begin_cut(), |gpu| gpu.begin_cut(&self.host))
    }

    /// Makes `folder` a copy of the store as of the cut. It may be called again after a failure.
    pub fn finish_cut(&self, folder: &Path) -> Result<()> {
        self.gpu.iter().try_for_each(|gpu| gpu.sweep(&self.host))?;
        self.host.finish_cut(folder)
    }

    pub fn status(&self) -> ShardStatus {
        let host = &self.host;
        let gpu = self.gpu.iter().map(|gpu| ("gpu".into(), gpu.stats(host)));
        let ssd = host.ssd.get().map(|ssd| ("ssd".into(), ssd.stats()));
        let transport = self.gpu.iter().map(|gpu| ("directStorage".into(), gpu.transport()));
        ShardStatus {
            index: self.shard,
            address: None,
            rows: host.rows(),
            device: self.gpu.as_ref().map_or("cpu", |gpu| &gpu.name).into(),
            caches: gpu.chain([("memory".into(), host.stats())]).chain(ssd).collect(),
            store: host.store_stats(),
            paths: self.paths.clone().into_iter().chain(transport).collect(),
        }
    }
}

fn chunks(len: usize, chunk_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(chunk_len).map(move |start| start..len.min(start + chunk_len))
}
