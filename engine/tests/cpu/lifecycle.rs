//! Expiry and admission, where the tiers make no difference.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use embank_api::key::Key;
use embank_api::request::{Import, Write};
use embank_engine::{Folder, Seed};
use serde_json::json;

use crate::harness::{Fixture, Table, eventually};

const DAY: u64 = 86_400;

/// The size of each file, by inode. One that a compaction removes meanwhile is left out.
fn files_in(folder: &Path) -> HashMap<u64, u64> {
    let files = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => files_in(&entry.path()),
        found => found.iter().map(|found| (found.ino(), found.len())).collect(),
    };
    folder.read_dir().unwrap().flatten().flat_map(files).collect()
}

fn set_expiry(fixture: &mut Fixture, period: Option<&str>) {
    fixture.config.table.spec.expire_after = period.map(|period| period.parse().unwrap());
}

/// Lets that many seconds pass, and gives which of the first ids still have a row.
fn left_after(seconds: u64, fixture: &Fixture, table: &Table) -> Vec<i64> {
    table.shard.expire().unwrap();
    fixture.wait(seconds);
    table.shard.expire().unwrap();
    table.existing(&Vec::from_iter(0..100))
}

#[test]
fn disk_use_levels_off_under_new_ids_and_falls_when_they_stop() {
    for durability in ["journal", "checkpoint"] {
        let caches = json!({"memory": {"rows": 3000}});
        let spec = json!({"dimension": 64, "expireAfter": "80s", "durability": durability, "caches": caches});
        let fixture = Fixture::full_size(spec);
        let table = fixture.open();
        let round = |ids: &[i64]| {
            table.put(ids, &vec![1.0; ids.len() * 64]);
            fixture.wait(10);
            table.shard.expire().unwrap();
            files_in(&fixture.path("")).values().sum::<u64>()
        };
        // A round's rows are stamped at its end, and so nine rounds' are alive.
        let alive_bytes = 9 * 1000 * 64 * 4;
        for number in 0..80 {
            let bytes = round(&Vec::from_iter(number * 1000..(number + 1) * 1000));
            assert_eq!(table.rows(), 1000 * (number as u64 + 1).min(9));
            assert!(bytes < 5 * alive_bytes, "{bytes} bytes in round {number}");
        }
        let bytes = (0..12).fold(0, |_, _| round(&[]));
        assert!(table.rows() == 0 && bytes < alive_bytes / 10, "{bytes} bytes");
    }
}

#[test]
fn rows_expire_unasked_however_often_the_shard_restarts() {
    let mut fixture = Fixture::new(json!({"dimension": 1, "expireAfter": "16s"}));
    fixture.config.tuning.expires_unasked = true;
    let mut table = fixture.open();
    table.put(&[1], &[1.0]);
    // No run lasts as long as the time between two rounds.
    for _ in 0..21 {
        fixture.wait(1);
        table.close();
        table = fixture.open();
    }
    eventually(|| table.rows() == 0);

    table.put(&[2], &[1.0]);
    eventually(|| {
        fixture.wait(1);
        table.rows() == 0
    });
}

#[test]
fn ages_start_when_expiry_is_turned_on_and_outlast_a_change_of_it() {
    let mut fixture = Fixture::new(json!({"dimension": 1}));
    let table = fixture.open();
    table.put(&[1], &[1.0]);
    assert_eq!(left_after(100 * DAY, &fixture, &table), [1]);
    table.close();

    set_expiry(&mut fixture, Some("10d"));
    let table = fixture.open();
    assert_eq!(left_after(6 * DAY, &fixture, &table), [1]);
    table.put(&[2], &[1.0]);
    table.close();

    set_expiry(&mut fixture, Some("5d"));
    let table = fixture.open();
    assert_eq!(left_after(4 * DAY, &fixture, &table), [2]);
    table.close();

    // No cut follows this import, and its file has no stamps.
    set_expiry(&mut fixture, None);
    let (table, imported) = (fixture.open(), Vec::from_iter(100..300));
    let import = Import { ids: imported[..].into(), values: vec![1.0; 200].into(), ..Import::default() };
    table.shard.write(&Write::Import(import), None).unwrap();
    drop(table);

    set_expiry(&mut fixture, Some("5d"));
    let table = fixture.open();
    assert_eq!((left_after(5 * DAY - 1, &fixture, &table), table.rows()), (vec![2], 201));
    assert_eq!((left_after(2, &fixture, &table), table.rows()), (vec![], 0));
}

#[test]
fn a_restore_onto_other_shards_keeps_the_ages_of_the_checkpoint() {
    let mut source = Fixture::new(json!({"dimension": 1, "shards": 3, "expireAfter": "10d"}));
    let ids = [0, 1, 2].map(|shard| Vec::from_iter((0..100).filter(|&id| Key::of(id).shard(3) == shard)));
    // The shards' clocks differ, and the first has no expiry any more.
    let parts = [(0, 9), (1, 7), (2, 3)].map(|(shard, age)| {
        set_expiry(&mut source, Some("10d"));
        let mut table = source.open_shard(shard);
        table.put(&ids[shard as usize], &vec![1.0; ids[shard as usize].len()]);
        table.shard.expire().unwrap();
        source.wait(age * DAY + 1);
        if shard == 0 {
            table.close();
            set_expiry(&mut source, None);
            table = source.open_shard(shard);
        }
        source.checkpoint_folder(shard, &table.checkpoint(0))
    });

    let fixture = Fixture::new(json!({"dimension": 1, "expireAfter": "10d"}));
    fixture.wait(1000 * DAY);
    let seed = Seed { origin: "source".into(), parts: parts.into() };
    Folder::lock(&fixture.config).unwrap().create(Some(seed)).unwrap();
    let table = fixture.open();
    let of = |shards: &[u32]| Vec::from_iter((0..100).filter(|&id| shards.contains(&Key::of(id).shard(3))));
    for (seconds, shards) in [(3 * DAY - 1, &[0, 1, 2][..]), (1, &[0, 2]), (4 * DAY, &[0]), (3 * DAY, &[])] {
        assert_eq!(left_after(seconds, &fixture, &table), of(shards));
    }
}

#[test]
fn a_flood_of_new_ids_admits_none_and_lets_frequent_ones_in() {
    let fixture = Fixture::full_size(json!({"dimension": 1, "admission": {"minUpdates": 5, "size": "16Ki"}}));
    let (table, frequent) = (fixture.open(), Vec::from_iter(-50..0));
    table.update(&[-100], &[1.0]);
    // Fifty times as many ids as there are counters, each in four updates.
    for first in (0..100_000).step_by(200) {
        let ids =
            Vec::from_iter((first..first + 800).chain(frequent.iter().copied()).filter(|&id| id < 100_000));
        table.update(&ids, &vec![1.0; ids.len()]);
    }
    assert_eq!((table.existing(&frequent), table.rows()), (frequent, 50));
    // This one was forgotten.
    (0..4).for_each(|_| table.update(&[-100], &[1.0]));
    assert_eq!(table.rows(), 50);
    table.update(&[-100], &[1.0]);
    assert_eq!(table.rows(), 51);
}
