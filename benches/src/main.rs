//! The benchmarks whose peer is RocksDB. The Python ones run it, with the ids in `FOLDER/ids`.
//!
//! `embank-bench memory|disk FOLDER BATCH STREAM...` times lookups of each stream of ids, in a table
//! for each `FOLDER/*.yaml` and then in RocksDB, and prints the rates for each stream as JSON.
//! `embank-bench puts FOLDER` prints the rows a second that RocksDB takes.

mod peer;

use std::error::Error;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::request::{Lookup, Write};
use embank_engine::{Shard, ShardConfig, Workers};
use peer::Peer;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const DIMENSION: usize = 64;
/// The sides take turns, so that a noisy moment falls on all.
const ROUNDS: usize = 8;

fn rows_of(ids: &[i64]) -> Vec<f32> {
    ids.iter()
        .flat_map(|&id| (0..DIMENSION).map(move |column| (id.rotate_left(column as u32) >> 48) as f32))
        .collect()
}

fn read_ids(path: &Path) -> Result<Vec<i64>> {
    Ok(bytemuck::pod_collect_to_vec(&std::fs::read(path)?))
}

fn load_embank(manifest: &Path, ids: &[i64], threads: Option<NonZero<usize>>) -> Result<Shard> {
    let table = embank_api::manifest::parse(&std::fs::read_to_string(manifest)?)?.remove(0);
    let shard = Shard::open(ShardConfig::new(
        table,
        0,
        manifest.with_extension("data"),
        Arc::new(Workers::new(threads)?),
    ))?;
    for ids in ids.chunks(1 << 16) {
        shard.write(&Write::Put { ids: ids.into(), values: rows_of(ids).into() }, None)?;
    }
    // No write-back of the load is left to run during the timing.
    let id = "20270101-000000-000".to_owned().try_into()?;
    shard.begin_checkpoint(&id)?;
    shard.local_checkpoint(&id)?;
    Ok(shard)
}

type Side<'a> = Box<dyn Fn(&[i64], &mut [f32]) -> Result<()> + 'a>;

/// Each side comes with its batches to warm up, and its batches in a round. The last is checked.
fn take_turns(sides: &[(Side, usize, usize)], stream: &[i64], batch: usize) -> Result<Vec<f64>> {
    let (mut batches, mut out) = (stream.chunks_exact(batch), vec![0.0; batch * DIMENSION]);
    let mut spent = vec![Duration::ZERO; sides.len()];
    for round in 0..=ROUNDS {
        for (side, (lookup, warm_up, turns)) in sides.iter().enumerate() {
            for turn in 0..if round == 0 { *warm_up } else { *turns } {
                let (ids, start) = (batches.next().ok_or("the stream is too short")?, Instant::now());
                lookup(ids, &mut out)?;
                spent[side] += if round == 0 { Duration::ZERO } else { start.elapsed() };
                assert!(turn + 1 != *turns || out == rows_of(ids), "side {side} gave wrong rows");
            }
        }
    }
    Ok(sides
        .iter()
        .zip(spent)
        .map(|(side, spent)| (ROUNDS * side.2 * batch) as f64 / spent.as_secs_f64())
        .collect())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (job, folder) =
        (arguments.next().ok_or("no job")?, PathBuf::from(arguments.next().ok_or("no folder")?));
    let ids = read_ids(&folder.join("ids"))?;
    if job == "puts" {
        let (rows, start) = (rows_of(&ids), Instant::now());
        peer::put_all(&folder, &ids, &rows)?;
        println!("{}", ids.len() as f64 / start.elapsed().as_secs_f64());
        return Ok(());
    }
    let (in_memory, batch) = (job == "memory", arguments.next().ok_or("no batch size")?.parse()?);
    let manifests =
        embank_engine::durable::list(&folder)?.into_iter().filter(|file| file.0.ends_with(".yaml"));
    let threads = in_memory.then_some(NonZero::<usize>::MIN);
    let shards = manifests.map(|file| load_embank(&file.1, &ids, threads)).collect::<Result<Vec<_>>>()?;
    let peer = if in_memory { Peer::in_memory(&folder, &ids) } else { Peer::on_disk(&folder, &ids) }?;

    let mut rates = serde_json::Map::new();
    for name in arguments {
        // A skewed stream takes long to fill a cache with its hot rows. RocksDB's holds few of them.
        let (ours, theirs) = match (in_memory, name.as_str()) {
            (true, _) => ((0, 100), (0, 4)),
            (false, "uniform") => ((8, 3), (8, 3)),
            (false, _) => ((400, 16), (20, 5)),
        };
        let mut sides: Vec<(Side, _, _)> = Vec::new();
        for shard in &shards {
            sides.push((Box::new(|ids, out| Ok(shard.lookup(&Lookup::of(ids), out)?)), ours.0, ours.1));
        }
        sides.push((Box::new(|ids, out| peer.lookup(ids, out)), theirs.0, theirs.1));
        rates.insert(name.clone(), take_turns(&sides, &read_ids(&folder.join(&name))?, batch)?.into());
    }
    for status in shards.iter().map(Shard::status) {
        assert_eq!(status.caches["memory"].evictions == 0, in_memory);
        assert!(
            in_memory || status.paths.values().all(|path| !path.contains("page cache")),
            "{:?}",
            status.paths
        );
    }
    println!("{}", serde_json::Value::from(rates));
    Ok(())
}
