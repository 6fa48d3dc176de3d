//! Read-only shards over checkpoints. `caches` makes tiers of that many rows.

use std::path::PathBuf;

use embank_api::Code;
use embank_api::key::Key;
use embank_api::request::{Lookup, Missing, Write};
use embank_api::spec::Dtype;
use embank_engine::{ServingShard, ShardConfig};
use rand::prelude::*;
use serde_json::{Value, json};

use super::cases::Caches;
use super::model::Requests;
use super::reference::Reference;
use super::{AWKWARD_IDS, Fixture, checkpoint_id};

const DTYPES: [&str; 4] = ["float32", "float16", "bfloat16", "int8"];

fn owned(ids: &[i64], shard: u32, shards: u32) -> Vec<i64> {
    ids.iter().copied().filter(|&id| Key::of(id).shard(shards) == shard).collect()
}

/// Steps the rows of `ids` in each shard, deletes `deleted`, and gives the parts of a checkpoint.
fn train(source: &Fixture, number: usize, ids: &[i64], deleted: &[i64]) -> Vec<PathBuf> {
    let (shards, mut random) = (source.config.table.spec.shards, StdRng::seed_from_u64(number as u64));
    let part = |shard| {
        let (table, ids) = (source.open_shard(shard), owned(ids, shard, shards));
        let gradients = (0..ids.len() * table.dimension).map(|_| random.random_range(-9.0..9.0));
        table.update(&ids, &Vec::from_iter(gradients));
        table.shard.write(&Write::Delete { ids: owned(deleted, shard, shards).into() }, None).unwrap();
        source.checkpoint_folder(shard, &table.checkpoint(number))
    };
    (0..shards).map(part).collect()
}

fn follower(mut spec: Value) -> Fixture {
    spec["follow"] = json!({"table": "source", "objectStore": {"url": "file:///unused"}});
    Fixture::new(spec)
}

fn open(fixture: &Fixture, shard: u32, parts: &[PathBuf]) -> embank_api::Result<ServingShard> {
    ServingShard::open(ShardConfig { shard, ..fixture.config.clone() }, parts, None)
}

fn read(shard: &ServingShard, lookup: &Lookup, dimension: usize) -> embank_api::Result<Vec<f32>> {
    let mut out = vec![f32::NAN; lookup.result_rows() * dimension];
    shard.lookup(lookup, &mut out).map(|()| out)
}

#[track_caller]
fn check_rounding(dtype: Dtype, source: &[f32], served: &[f32]) {
    let range =
        source.iter().copied().fold(f32::MIN, f32::max) - source.iter().copied().fold(f32::MAX, f32::min);
    for (&source, &served) in source.iter().zip(served) {
        match dtype {
            Dtype::Float32 => assert_eq!(served, source),
            Dtype::Float16 => assert_eq!(served, half::f16::from_f32(source).to_f32()),
            Dtype::Bfloat16 => assert_eq!(served, half::bf16::from_f32(source).to_f32()),
            Dtype::Int8 => assert!((served - source).abs() <= range / 510.0 + 1e-6, "{served}, not {source}"),
        }
    }
}

pub fn a_checkpoint_is_served_alike_by_any_shards_and_caches(caches: Caches) {
    for seed in 0..12 {
        let mut random = StdRng::seed_from_u64(seed as u64);
        let (dimension, (from, to)) =
            ([8, 1, 64, 7, 12][seed % 5], [(1, 1), (2, 3), (3, 1), (1, 2), (3, 2)][seed / 2 % 5]);
        println!("seed {seed}");
        let source = Fixture::new(json!({
            "dimension": dimension,
            "shards": from,
            "dtype": DTYPES[seed % 3],
            "optimizer": {"type": (["adam", "sgd", "rowwiseAdagrad"][seed / 4]), "learningRate": 0.1},
            "initializer": {"type": "normal", "seed": seed},
        }));
        let ids = Vec::from_iter(AWKWARD_IDS.into_iter().chain((0..400).map(|_| random.random())));
        train(&source, 0, &ids[..300], &[]);
        let mut parts = train(&source, 1, &ids[..100], &ids[250..300]);
        parts.shuffle(&mut random);
        let tables = Vec::from_iter((0..from).map(|shard| source.open_shard(shard)));

        let with = |caches| {
            follower(
                json!({"dimension": dimension, "shards": to, "dtype": DTYPES[seed % 4], "caches": caches}),
            )
        };
        let (plain, tiered) = (with(json!({})), with(caches([3, 30, 1000][seed % 3])));
        let spec = &plain.config.table.spec;
        for shard in 0..to {
            let (written, ids) = (owned(&ids[..250], shard, to), owned(&ids, shard, to));
            let rows = read(&open(&plain, shard, &parts).unwrap(), &Lookup::of(&ids), dimension).unwrap();
            for (&id, row) in ids.iter().zip(rows.chunks(dimension)) {
                check_rounding(spec.dtype, &tables[Key::of(id).shard(from) as usize].get(&[id]), row);
            }
            let mut reference = Reference::new(spec, &ids, &rows);
            let values = rows[..written.len() * dimension].into();
            reference.write(&Write::Put { ids: written[..].into(), values });

            let served = open(&tiered, shard, &parts).unwrap();
            let random = StdRng::seed_from_u64(seed as u64);
            let mut requests = Requests { random, ids: ids.clone(), dimension, state_len: 0 };
            for count in [0, 1, 5, 40, 200].repeat(4) {
                served.prefetch(&requests.some_ids(count)).unwrap();
                let wanted = requests.some_ids(count);
                let lookup = requests.lookup(wanted);
                reference.check(&lookup, read(&served, &lookup, dimension));
            }
            assert_eq!(read(&served, &Lookup::of(&ids), dimension).unwrap(), rows);
            assert_eq!([served.rows().unwrap(), served.status().rows], [written.len() as u64; 2]);
        }
    }
}

/// `tier` is the topmost.
pub fn a_new_version_starts_warm_beside_the_old(tier: &str) {
    let source = Fixture::new(json!({"dimension": 4, "shards": 2}));
    let (ids, hot) = (Vec::from_iter(0..1000), Vec::from_iter(500..550));
    let (old_parts, new_parts) = (train(&source, 0, &ids, &[]), train(&source, 1, &ids, &hot[..1]));
    let mut caches = json!({"memory": {"rows": 100}, "ssd": {"rows": 200, "policy": "lru"}});
    caches[tier] = json!({"rows": 100});
    let fixture = follower(json!({"dimension": 4, "caches": caches}));
    let get = |shard: &ServingShard, ids| read(shard, &Lookup::of(ids), 4).unwrap();
    let expected = [&old_parts, &new_parts].map(|parts| get(&open(&fixture, 0, parts).unwrap(), &ids));
    assert_ne!(expected[0], expected[1]);

    let old = open(&fixture, 0, &old_parts).unwrap();
    get(&old, &hot);
    let new = ServingShard::open(fixture.config.clone(), &new_parts, Some(&old)).unwrap();
    get(&new, &hot[1..]);
    let stats = new.status().caches[tier];
    assert_eq!((stats.rows, stats.misses), (49, 0));
    let deleted = Lookup { missing: Missing::Error, ..Lookup::of(&hot[..1]) };
    assert_eq!(read(&new, &deleted, 4).unwrap_err().code, Code::RowNotFound);

    std::fs::remove_dir_all(&source.config.data_dir).unwrap();
    for _ in 0..3 {
        assert_eq!([get(&old, &ids), get(&new, &ids)], expected);
    }
    assert!(new.status().caches["ssd"].rows > 0);
}

pub fn a_full_tier_holds_a_version_or_refuses_it(tier: &str) {
    let source = Fixture::new(json!({"dimension": 4}));
    let ids = Vec::from_iter(0..600);
    let (parts, own) = (train(&source, 0, &ids, &[]), owned(&ids, 1, 2));
    let with = |rows: usize| {
        let mut caches = json!({"memory": {"rows": 1}});
        caches[tier] = json!({"rows": rows, "policy": "full"});
        open(&follower(json!({"dimension": 4, "shards": 2, "dtype": "int8", "caches": caches})), 1, &parts)
    };
    let served = with(own.len()).unwrap();
    read(&served, &Lookup::of(&own), 4).unwrap();
    let status = served.status();
    assert_eq!((status.caches[tier].rows, status.store.reads), (own.len() as u64, 0));
    assert!(with(own.len() - 1).err().unwrap().message.contains("has policy full"));
}

pub fn bad_parts_are_refused_and_no_file_changes(caches: Caches) {
    let source = Fixture::new(json!({"dimension": 4, "shards": 3}));
    let ids = Vec::from_iter(0..100);
    let parts = train(&source, 0, &ids, &[]);
    let files = || {
        let paths = parts.iter().flat_map(|part| part.read_dir().unwrap()).map(|file| file.unwrap().path());
        std::collections::BTreeMap::from_iter(paths.map(|path| (path.clone(), std::fs::read(path).unwrap())))
    };
    let (before, fixture) = (files(), follower(json!({"dimension": 4, "shards": 2, "caches": caches(5)})));
    for (fixture, parts, message) in [
        (&fixture, &parts[..0], "no part"),
        (&fixture, &parts[1..], "lacks part 0"),
        (
            &follower(json!({"dimension": 5})),
            &parts[..],
            "the checkpoint has dimension 4, but the table has 5",
        ),
    ] {
        let error = open(fixture, 0, parts).err().unwrap();
        assert!(error.code == Code::InvalidConfig && error.message.contains(message), "{error}");
    }
    let served = open(&fixture, 0, &parts[..2]).unwrap();
    read(&served, &Lookup::of(&owned(&ids, 0, 2)), 4).unwrap();
    assert_eq!(read(&served, &Lookup::of(&ids), 4).unwrap_err().code, Code::WrongShard);
    drop(served);
    assert!(files() == before);
}

pub fn int8_takes_flat_and_extreme_rows(caches: Caches) {
    let source = Fixture::new(json!({"dimension": 4}));
    let table = source.open();
    let rows = [[0.0; 4], [-2.5; 4], [0.0, 1.0, 254.0, 255.0], [f32::MIN, f32::MAX, f32::MAX, f32::MIN]];
    table.put(&[0, 1, 2, 3], rows.as_flattened());
    table.checkpoint(0);
    let fixture = follower(json!({"dimension": 4, "dtype": "int8", "caches": caches(2)}));
    let served = open(&fixture, 0, &[source.checkpoint_folder(0, &checkpoint_id(0))]).unwrap();
    let found = read(&served, &Lookup::of(&[0, 1, 2, 3]), 4).unwrap();
    assert_eq!(found[..12], rows.as_flattened()[..12]);
    assert!(found[12..].iter().zip(rows[3]).all(|(found, row)| (found / 1e38 - row.signum()).abs() < 1e-5));
}
