//! RocksDB, tuned for each job as a team that chose it would tune it.

use std::path::Path;

use embank_api::split::Distinct;
use rocksdb::{
    BlockBasedOptions, Cache, DB, DBCompressionType, DataBlockIndexType, Options, SstFileWriter, WriteBatch,
    WriteOptions,
};

use crate::{DIMENSION, Result, rows_of};

pub struct Peer {
    db: DB,
    threads: usize,
}

fn options(cache_bytes: usize) -> Options {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_hyper_clock_cache(cache_bytes, 0));
    table.set_bloom_filter(10.0, false);
    table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&table);
    options.set_compression_type(DBCompressionType::None);
    options
}

impl Peer {
    /// Every block is in the block cache, and one thread reads.
    pub fn in_memory(folder: &Path, ids: &[i64]) -> Result<Self> {
        let peer = Self::load(folder, ids, options(4 * ids.len() * DIMENSION * size_of::<f32>()), 1)?;
        assert_eq!(peer.db.iterator(rocksdb::IteratorMode::Start).count(), ids.len());
        Ok(peer)
    }

    /// Its index and filter are in RAM besides the block cache.
    pub fn on_disk(folder: &Path, ids: &[i64]) -> Result<Self> {
        let mut options = options(128 << 20);
        options.set_use_direct_reads(true);
        Self::load(folder, ids, options, 16)
    }

    /// One sorted run is what a full compaction leaves, and RocksDB's best case.
    fn load(folder: &Path, ids: &[i64], options: Options, threads: usize) -> Result<Self> {
        let db = DB::open_cf_with_opts(&options, folder.join("rocksdb"), [("default", options.clone())])?;
        let mut sorted = ids.to_vec();
        sorted.sort_unstable_by_key(|id| id.to_be_bytes());
        let (path, mut file) = (folder.join("sorted"), SstFileWriter::create(&options));
        file.open(&path)?;
        sorted
            .iter()
            .try_for_each(|&id| file.put(id.to_be_bytes(), bytemuck::cast_slice(&rows_of(&[id]))))?;
        file.finish()?;
        let mut moving = rocksdb::IngestExternalFileOptions::default();
        moving.set_move_files(true);
        db.ingest_external_file_opts(&moving, vec![path])?;
        Ok(Self { db, threads })
    }

    pub fn lookup(&self, ids: &[i64], out: &mut [f32]) -> Result<()> {
        let Distinct { ids, index_of } = Distinct::of(ids);
        let mut keys: Vec<_> = ids.iter().map(|id| id.to_be_bytes()).zip(0..).collect::<Vec<(_, usize)>>();
        keys.sort_unstable_by_key(|(key, _)| u64::from_be_bytes(*key));
        let family = self.db.cf_handle("default").ok_or("no default family")?;
        let read = |keys: &[([u8; 8], usize)]| {
            self.db.batched_multi_get_cf(family, keys.iter().map(|(key, _)| key), true)
        };
        let values = std::thread::scope(|scope| {
            let mut parts = keys.chunks(keys.len().div_ceil(self.threads));
            let first = parts.next().unwrap_or_default();
            let others = Vec::from_iter(parts.map(|keys| scope.spawn(|| read(keys))));
            let mut values = read(first);
            values.extend(others.into_iter().flat_map(|part| part.join().expect("a read doesn't panic")));
            values
        });
        let mut found: Vec<&[u8]> = vec![&[]; ids.len()];
        for ((_, index), value) in keys.iter().zip(&values) {
            found[*index] = value.as_ref().map_err(Clone::clone)?.as_deref().ok_or("a row is missing")?;
        }
        for (row, index) in out.chunks_exact_mut(DIMENSION).zip(index_of) {
            bytemuck::cast_slice_mut(row).copy_from_slice(found[index as usize]);
        }
        Ok(())
    }
}

/// Batched puts with no write-ahead log, until they are flushed.
pub fn put_all(folder: &Path, ids: &[i64], rows: &[f32]) -> Result<()> {
    let mut options = options(128 << 20);
    options.increase_parallelism(std::thread::available_parallelism()?.get() as i32);
    options.set_max_write_buffer_number(4);
    let (db, mut unlogged) = (DB::open(&options, folder.join("rocksdb"))?, WriteOptions::default());
    unlogged.disable_wal(true);
    for (ids, rows) in ids.chunks(1 << 14).zip(rows.chunks(DIMENSION << 14)) {
        let mut batch = WriteBatch::default();
        for (id, row) in ids.iter().zip(rows.chunks_exact(DIMENSION)) {
            batch.put(id.to_be_bytes(), bytemuck::cast_slice(row));
        }
        db.write_opt(batch, &unlogged)?;
    }
    Ok(db.flush()?)
}
