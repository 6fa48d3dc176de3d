//! Warm starts. A clean stop leaves the rows of the GPU and memory tiers in the cache file, one after
//! another, and the next start reads them back in bulk. A tier that holds the whole shard is loaded
//! by a scan of the store instead, which works after a crash too.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use embank_api::key::{Key, shard_range};
use embank_api::plan::{Plan, SsdLayout};
use embank_api::spec::{DirectStorage, Policy};
use embank_api::{Code, Result};

use crate::durable::{self, at};
use crate::gpu::Records;
use crate::ssd::file::{self, Header, HotRows, Preserved};
use crate::ssd::{SsdTier, record};
use crate::stack::Stack;
use crate::{ShardConfig, system};

const STRETCH_BYTES: u64 = 4 << 20;
/// Written rows leave the page cache in steps of this size.
const SYNC_BYTES: u64 = 64 << 20;
const MAX_SCAN_THREADS: usize = 8;

impl Stack {
    /// Opens the SSD tier and fills the tiers above it. Nothing else runs yet.
    pub fn warm_up(&mut self, config: &ShardConfig, plan: &Plan) -> Result<()> {
        let (caches, path) = (&config.table.spec.caches, config.hot_file());
        let preserved = Preserved::open(&path, self.host.store.contents().as_deref());
        let mut preload = match &preserved {
            Ok(preserved) => format!("{} hot rows from the preserved file", self.preload(preserved)?),
            Err(why) => format!("nothing from a preserved file, since {why}"),
        };
        if self.host.holds_every_row() || self.gpu.as_ref().is_some_and(|gpu| gpu.is_full_policy) {
            preload += "; the whole shard from the store";
        }
        self.paths.insert("preload".into(), preload);

        let ssd_path = caches.ssd.as_ref().map(|_| config.cache_file());
        let preserved = preserved.ok().filter(|_| ssd_path.as_ref() == Some(&path));
        if ssd_path.as_ref() != Some(&path) {
            let _ = durable::remove(&path);
        }
        if let (Some(spec), Some(layout), Some(path)) = (&caches.ssd, plan.ssd, ssd_path) {
            // The table comes first for the room on its own volume.
            let device =
                |path: &Path| path.ancestors().find_map(|path| path.metadata().ok()).map(|found| found.dev());
            let is_beside_table = device(&path) == device(&config.data_dir);
            let spare = if is_beside_table { plan.cached_bytes() + 2 * plan.journal_bytes } else { 0 };
            let is_required = self.gpu.is_some()
                && caches.gpu.iter().any(|gpu| gpu.direct_storage == DirectStorage::Required);
            let way = match SsdTier::open(spec, layout, &path, spare, preserved, &config.tuning) {
                Ok(ssd) => self.host.ssd.get_or_init(|| ssd).path().into(),
                Err(error) if error.code == Code::InvalidConfig || is_required => {
                    return Err(error.within("spec.caches.ssd"));
                }
                Err(error) => {
                    tracing::warn!("shard {} runs without its SSD cache: {error}", config.shard);
                    format!("off, since {error}")
                }
            };
            self.paths.insert("ssd".into(), way);
        }
        match self.gpu.as_ref().zip(self.host.ssd.get()) {
            Some((gpu, ssd)) => gpu.choose_transport(&self.host, &ssd.file),
            None => Ok(()),
        }
    }

    /// Gives how many rows the tiers took.
    fn preload(&self, Preserved { file, header }: &Preserved) -> Result<u64> {
        let (layout, hot) = (header.layout, header.hot);
        if let Some(gpu) = self.gpu.as_ref().filter(|gpu| !gpu.is_full_policy && hot.gpu > 0) {
            gpu.preload(&self.host, &Records { file, start: layout.hot_start(), salt: hot.salt }, hot.gpu)?;
        }
        let len = layout.record_bytes as usize / size_of::<f32>();
        let step = STRETCH_BYTES.div_ceil(layout.record_bytes);
        let (mut buffer, end) =
            (Vec::new(), hot.gpu + if self.host.holds_every_row() { 0 } else { hot.memory });
        for first in (hot.gpu..end).step_by(step as usize) {
            buffer.resize(step.min(end - first) as usize * len, 0.0);
            // What isn't read fails its checksums.
            let _ = file.read_exact_at(
                bytemuck::cast_slice_mut(&mut buffer),
                layout.hot_start() + first * layout.record_bytes,
            );
            let records = (first..).zip(buffer.chunks_exact(len));
            let rows = Vec::from_iter(
                records.filter_map(|(position, bytes)| record::read(hot.salt, position, bytes)),
            );
            self.host.preload(rows.into_iter());
        }
        system::drop_cached_pages(file);
        Ok(self.host.stats().rows + self.gpu.as_ref().map_or(0, |gpu| gpu.stats(&self.host).rows))
    }

    /// Scans the store into each tier that should hold all of it. The SSD tier's writer is running.
    pub fn load_whole_shard(&self, config: &ShardConfig) -> Result<()> {
        let (host, spec) = (&self.host, &config.table.spec);
        let is_full = spec.caches.ssd.as_ref().is_some_and(|ssd| ssd.policy == Policy::Full);
        // Its index loses an id now and then, which is no reason to write the file anew.
        let ssd = host.ssd.get().filter(|ssd| is_full && ssd.stats().rows < host.rows() - host.rows() / 100);
        let (gpu, to_memory) = (self.gpu.as_ref().filter(|gpu| gpu.is_full_policy), host.holds_every_row());
        if host.rows() == 0 || (ssd.is_none() && gpu.is_none() && !to_memory) {
            return Ok(());
        }
        let deliver = |ids: &[i64], numbers: &[f32]| {
            let rows = ids.iter().copied().zip(numbers.chunks_exact(host.shape.width()));
            to_memory.then(|| host.preload(rows.clone()));
            ssd.inspect(|ssd| ssd.replace(rows.map(|(id, row)| (id, Some(row)))));
            gpu.map_or(Ok(()), |gpu| gpu.preload_rows(host, ids, numbers))
        };
        let scan = |keys: std::ops::RangeInclusive<Key>| {
            let (mut ids, mut numbers, mut delivered) = (Vec::new(), Vec::new(), Ok(()));
            host.store.scan(*keys.start(), |key, row| {
                if keys.contains(&key) {
                    ids.push(key.id());
                    numbers.extend_from_slice(row);
                }
                if ids.len() * (8 + size_of_val(row)) >= 256 << 10 {
                    delivered = deliver(&ids, &numbers);
                    ids.clear();
                    numbers.clear();
                }
                delivered.is_ok() && keys.contains(&key)
            })?;
            delivered.and_then(|()| deliver(&ids, &numbers))
        };
        // These parts of the key space make up the shard's own.
        let threads = host.workers.compute.threads().min(MAX_SCAN_THREADS) as u32;
        let parts =
            (0..threads).map(|part| shard_range(config.shard * threads + part, spec.shards * threads));
        std::thread::scope(|scope| {
            let scans = Vec::from_iter(parts.map(|keys| scope.spawn(|| scan(keys))));
            scans.into_iter().try_for_each(|scan| scan.join().expect("a scan doesn't panic"))
        })
    }

    /// Loads the ids that `other` has in its GPU and memory tiers, while that goes on serving.
    pub fn warm_like(&self, other: &Self) -> Result<()> {
        if let Some(gpu) = other.gpu.as_ref().filter(|gpu| !gpu.is_full_policy) {
            gpu.each_cached(&other.host, |ids| self.prefetch(ids))?;
        }
        if self.host.holds_every_row() {
            return Ok(());
        }
        other.host.each_cached(|ids, _| self.host.load(ids).map(|()| true))
    }

    /// Leaves the cache file ready for the next start. The store has every row by now.
    pub fn preserve(&self, config: &ShardConfig) -> Result<()> {
        let (host, path) = (&self.host, config.hot_file());
        let is_ssd_file = config.table.spec.caches.ssd.is_some() && path == config.cache_file();
        let Some(contents) = host.store.contents() else { return Ok(()) };
        let gpu = self.gpu.as_ref().filter(|gpu| !gpu.is_full_policy);
        let in_memory = if host.holds_every_row() { 0 } else { host.stats().rows };
        let wanted = gpu.map_or(0, |gpu| gpu.used_slots()) + in_memory;
        let created;
        let (file, layout, ring) = match host.ssd.get() {
            Some(ssd) if ssd.is_writable && is_ssd_file => {
                (&ssd.file, ssd.layout, Some(at(&path, ssd.preserve())?))
            }
            _ if wanted == 0 || is_ssd_file => return Ok(()),
            _ => {
                let layout = SsdLayout::of_hot_rows(host.shape.bytes() as u64, wanted);
                created = file::create(&path, layout.file_bytes(), 0)?;
                (&created, layout, None)
            }
        };
        let mut hot = HotRows { salt: system::random(), gpu: 0, memory: 0 };
        if let Some(gpu) = gpu {
            hot.gpu = gpu.preserve(
                host,
                &Records { file, start: layout.hot_start(), salt: hot.salt },
                layout.hot_rows,
            )?;
        }
        if in_memory > 0 {
            self.preserve_memory(&path, file, &layout, &mut hot)?;
        }
        at(&path, Header::new(contents, layout, ring, hot).write(file))?;
        system::drop_cached_pages(file);
        // Others may read it from now on.
        at(&path, file.lock_shared())
    }

    fn preserve_memory(&self, path: &Path, file: &File, layout: &SsdLayout, hot: &mut HotRows) -> Result<()> {
        let (len, mut records) = (layout.record_bytes as usize / size_of::<f32>(), Vec::new());
        self.host.each_cached(|ids, rows| {
            let first = hot.gpu + hot.memory;
            let count = (ids.len() as u64).min(layout.hot_rows - first);
            records.resize(count as usize * len, 0.0);
            let rows = ids.iter().zip(rows.chunks_exact(self.host.shape.width()));
            for ((position, record), (&id, row)) in (first..).zip(records.chunks_exact_mut(len)).zip(rows) {
                record::write(hot.salt, position, id, row, record);
            }
            let (start, end) = (first * layout.record_bytes, (first + count) * layout.record_bytes);
            at(path, file.write_all_at(bytemuck::cast_slice(&records), layout.hot_start() + start))?;
            if start / SYNC_BYTES != end / SYNC_BYTES {
                at(path, file.sync_data())?;
                system::drop_cached_pages(file);
            }
            hot.memory += count;
            Ok(first + count < layout.hot_rows)
        })
    }
}
