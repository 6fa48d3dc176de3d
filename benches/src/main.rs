//! Times lookups of rows that are all in memory, in Embank's engine and in a tuned RocksDB.
//!
//! `embank-bench FOLDER BATCH STREAM...` reads `table.yaml`, `ids` and each stream of ids from the
//! folder, and prints both rates for each stream as JSON. benches/cpu.py runs it.

use std::error::Error;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::request::{Lookup, Write};
use embank_api::split::Distinct;
use embank_engine::{Shard, ShardConfig, Workers};
use rocksdb::{BlockBasedOptions, Cache, DB, DBCompressionType, DataBlockIndexType, Options, SstFileWriter};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const DIMENSION: usize = 64;
/// The two sides take turns, so that a noisy moment falls on both.
const ROUNDS: usize = 8;
const BATCHES_PER_ROUND: [usize; 2] = [100, 4];

fn rows_of(ids: &[i64]) -> Vec<f32> {
    ids.iter()
        .flat_map(|&id| (0..DIMENSION).map(move |column| (id.rotate_left(column as u32) >> 48) as f32))
        .collect()
}

fn read_ids(path: &Path) -> Result<Vec<i64>> {
    Ok(bytemuck::pod_collect_to_vec(&std::fs::read(path)?))
}

fn load_embank(folder: &Path, ids: &[i64]) -> Result<Shard> {
    let table = embank_api::manifest::parse(&std::fs::read_to_string(folder.join("table.yaml"))?)?.remove(0);
    let one_thread = Arc::new(Workers::new(NonZero::new(1))?);
    let shard = Shard::open(ShardConfig::new(table, 0, folder.join("engine"), one_thread))?;
    for ids in ids.chunks(1 << 16) {
        shard.write(&Write::Put { ids: ids.into(), values: rows_of(ids).into() }, None)?;
    }
    Ok(shard)
}

fn load_rocksdb(folder: &Path, ids: &[i64]) -> Result<DB> {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_hyper_clock_cache(4 * ids.len() * DIMENSION * size_of::<f32>(), 0));
    table.set_bloom_filter(10.0, false);
    table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&table);
    options.set_compression_type(DBCompressionType::None);
    let db = DB::open_cf_with_opts(&options, folder.join("rocksdb"), [("default", options.clone())])?;

    // One sorted run is what a full compaction leaves, and RocksDB's best case.
    let mut sorted = ids.to_vec();
    sorted.sort_unstable_by_key(|id| id.to_be_bytes());
    let (path, mut file) = (folder.join("sorted"), SstFileWriter::create(&options));
    file.open(&path)?;
    sorted.iter().try_for_each(|&id| file.put(id.to_be_bytes(), bytemuck::cast_slice(&rows_of(&[id]))))?;
    file.finish()?;
    db.ingest_external_file(vec![path])?;
    // Reading every block puts it in the block cache.
    assert_eq!(db.iterator(rocksdb::IteratorMode::Start).count(), ids.len());
    Ok(db)
}

fn rocksdb_lookup(db: &DB, ids: &[i64], out: &mut [f32]) -> Result<()> {
    let Distinct { ids, index_of } = Distinct::of(ids);
    let mut keys: Vec<_> = ids.iter().map(|id| id.to_be_bytes()).zip(0..).collect::<Vec<(_, usize)>>();
    keys.sort_unstable_by_key(|(key, _)| u64::from_be_bytes(*key));
    let family = db.cf_handle("default").ok_or("no default family")?;
    let values = db.batched_multi_get_cf(family, keys.iter().map(|(key, _)| key), true);
    let mut found: Vec<&[u8]> = vec![&[]; ids.len()];
    for ((_, index), value) in keys.iter().zip(&values) {
        found[*index] = value.as_ref().map_err(Clone::clone)?.as_deref().ok_or("a row is missing")?;
    }
    for (row, index) in out.chunks_exact_mut(DIMENSION).zip(index_of) {
        bytemuck::cast_slice_mut(row).copy_from_slice(found[index as usize]);
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = PathBuf::from(arguments.next().ok_or("no folder")?);
    let batch: usize = arguments.next().ok_or("no batch size")?.parse()?;
    let ids = read_ids(&folder.join("ids"))?;
    let (shard, db) = (load_embank(&folder, &ids)?, load_rocksdb(&folder, &ids)?);

    let mut rates = serde_json::Map::new();
    let mut out = vec![0.0; batch * DIMENSION];
    for name in arguments {
        let stream = read_ids(&folder.join(&name))?;
        let mut batches = stream.chunks_exact(batch);
        let mut spent = [Duration::ZERO; 2];
        for side in [0, 1].repeat(ROUNDS) {
            for turn in 0..BATCHES_PER_ROUND[side] {
                let (ids, start) = (batches.next().ok_or("the stream is too short")?, Instant::now());
                match side {
                    0 => shard.lookup(&Lookup::of(ids), &mut out)?,
                    _ => rocksdb_lookup(&db, ids, &mut out)?,
                }
                spent[side] += start.elapsed();
                assert!(
                    turn + 1 < BATCHES_PER_ROUND[side] || out == rows_of(ids),
                    "side {side} gave wrong rows"
                );
            }
        }
        let rate =
            |side: usize| (ROUNDS * BATCHES_PER_ROUND[side] * batch) as f64 / spent[side].as_secs_f64();
        rates.insert(name, serde_json::json!([rate(0), rate(1)]));
    }
    assert_eq!(shard.status().caches["memory"].evictions, 0);
    println!("{}", serde_json::Value::from(rates));
    Ok(())
}
