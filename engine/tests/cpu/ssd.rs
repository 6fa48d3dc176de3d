//! The SSD tier, and the file that a clean stop preserves.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;

use embank_api::Code;
use embank_api::request::Write;
use embank_engine::Shard;
use rand::prelude::*;
use serde_json::json;

use crate::cases;
use crate::harness::tiers::{cold, misses_of, rows_of, warm, with_tier};
use crate::harness::{Fixture, model};

cases!(|rows| json!({"memory": {"rows": rows}, "ssd": {"rows": 4 * rows}}));
cases!("ssd"; tiers: a_scan_leaves_the_hot_rows, a_full_tier_holds_the_shard_and_refuses_more, a_clean_restart_is_warm);

#[test]
fn matches_a_plain_map() {
    model::run_seeds(20, |seed, random| {
        json!({
            "memory": model::any_tier(random, &[1, 2, 7, 40]),
            "ssd": if seed % 8 == 7 { json!({"size": "128Ki"}) } else { model::any_tier(random, &[1, 5, 60, 200, 400]) },
            "store": {"directIo": seed % 3 == 0},
        })
    });
    model::run_large(json!({"memory": {"rows": 2000}, "ssd": {"rows": 20_000}}), 8, "adam", 30_000, 20_000);
}

/// A table whose rows are all in a preserved file.
fn preserved(rows: i64) -> (Fixture, Vec<i64>) {
    let (mut fixture, ids) = (with_tier("ssd", json!({"rows": rows})), Vec::from_iter(0..rows));
    fixture.config.table.spec.caches.memory.rows = Some(100);
    let table = fixture.open();
    table.put(&ids, &rows_of(&ids));
    table.close();
    (fixture, ids)
}

#[test]
fn every_way_of_reading_gives_the_rows_and_is_named() {
    let (mut fixture, ids) = preserved(20_000);
    for (direct_io, io_uring, way) in
        [(false, true, "page cache"), (true, false, "direct IO"), (true, true, "direct IO")]
    {
        (fixture.config.tuning.direct_io, fixture.config.tuning.io_uring) = (direct_io, io_uring);
        let table = fixture.open();
        assert!(misses_of(&table, "ssd", &ids) <= 5 && table.stats("ssd").hits > 19_000);
        let path = &table.shard.status().paths["ssd"];
        assert!(path.contains(way) && (io_uring || !path.contains("with io_uring")), "{path}");
        table.close();
    }
}

#[test]
fn a_damaged_or_truncated_file_costs_only_hits() {
    let (fixture, ids) = preserved(3000);
    let path = fixture.config.cache_file();
    let whole = fs::read(&path).unwrap();
    let mut errors = 0;
    for seed in 0..40 {
        let mut random = StdRng::seed_from_u64(seed);
        fs::write(&path, &whole).unwrap();
        let file = OpenOptions::new().write(true).open(&path).unwrap();
        let used = Vec::from_iter((0..whole.len()).filter(|&at| whole[at] != 0));
        let damage = |random: &mut StdRng| {
            let at = *used.choose(random).unwrap();
            match seed % 4 {
                0 => file.set_len(at as u64),
                1 => file.write_all_at(&[whole[at] ^ 1 << random.random_range(0..8)], at as u64),
                2 => file.write_all_at(&[0; 512], at as u64 / 512 * 512),
                // A block that landed in the wrong place.
                _ => file.write_all_at(
                    &whole[used.choose(random).unwrap() / 4096 * 4096..][..4096],
                    at as u64 / 4096 * 4096,
                ),
            }
            .unwrap();
        };
        // Before a start, and under a running shard.
        (0..seed % 3).for_each(|_| damage(&mut random));
        let table = fixture.open();
        damage(&mut random);
        misses_of(&table, "ssd", &ids);
        errors += table.stats("ssd").errors;
        super::harness::eventually(|| misses_of(&table, "ssd", &ids) < 300);
    }
    assert!(errors > 0);
}

#[test]
fn the_file_never_outgrows_its_size_and_follows_writes() {
    let fixture = with_tier("ssd", json!({"size": "256Ki"}));
    let (table, ids) = (fixture.open(), Vec::from_iter(0..100_000));
    for (number, ids) in ids.chunks(5000).enumerate() {
        table.put(ids, &vec![1.0; 15_000]);
        table.checkpoint(2 * number);
        table.put(ids, &rows_of(ids));
        table.checkpoint(2 * number + 1);
        assert!(misses_of(&table, "ssd", ids) < 5000);
        assert!(fs::metadata(fixture.config.cache_file()).unwrap().len() <= 256 << 10);
    }
    assert!(table.stats("ssd").evictions > 0);
    table.close();
    assert!(fs::metadata(fixture.config.cache_file()).unwrap().len() <= 256 << 10);
}

#[test]
fn a_size_that_the_volume_cant_have_is_refused_with_both_numbers() {
    let fixture = Fixture::full_size(json!({"dimension": 4096, "caches": {"ssd": {"size": "50Ti"}}}));
    let error = Shard::open(fixture.config.clone()).err().unwrap();
    let numbers =
        error.message.split(' ').filter(|word| word.len() > 5 && word.starts_with(char::is_numeric));
    assert!(error.code == Code::InvalidConfig && numbers.count() == 2, "{error}");
}

#[test]
fn readers_share_a_copy_and_never_see_it_after_their_own_writes() {
    let (mut fixture, ids) = (with_tier("ssd", json!({"rows": 2000})), Vec::from_iter(0..2000));
    let table = cold(&fixture, &ids);
    warm(&table, "ssd", &ids);
    let id = table.checkpoint(1);
    table.close();
    let shared = tempfile::tempdir().unwrap();
    let (original, ssd) =
        (fixture.config.cache_file(), fixture.config.table.spec.caches.ssd.as_mut().unwrap());
    (ssd.directory, ssd.read_only) = (shared.path().to_str().map(String::from), true);
    fs::create_dir(shared.path().join("t")).unwrap();
    fs::copy(&original, fixture.config.cache_file()).unwrap();

    let copies = [fixture.restored(&id), fixture.restored(&id)];
    let [first, second] = [copies[0].open(), copies[1].open()];
    first.put(&ids[..100], &[7.0; 300]);
    first.shard.write(&Write::Delete { ids: vec![100].into() }, None).unwrap();
    first.checkpoint(0);
    assert!(first.get(&ids[..100]) == [7.0; 300] && first.get(&[100]) != rows_of(&[100]));
    assert!(misses_of(&first, "ssd", &ids[101..]) <= 1 && misses_of(&second, "ssd", &ids) <= 1);
    first.close();
    assert!(fs::read(fixture.config.cache_file()).unwrap() == fs::read(original).unwrap());

    let stale = copies[0].open();
    assert!(stale.shard.status().paths["ssd"].starts_with("off") && stale.get(&ids[..100]) == [7.0; 300]);
}

#[test]
fn a_file_is_not_believed_after_a_crash_or_by_another_table() {
    let ((fixture, ids), (other, _)) = (preserved(500), preserved(500));
    fs::copy(fixture.config.cache_file(), other.config.cache_file()).unwrap();
    assert_eq!(misses_of(&other.open(), "ssd", &ids), 500);
    drop(fixture.open());
    assert_eq!(misses_of(&fixture.open(), "ssd", &ids), 500);
}

#[test]
fn hot_rows_outlive_a_change_of_the_caches() {
    let (mut fixture, ids) = preserved(2000);
    let table = fixture.open();
    (0..6).for_each(|_| warm(&table, "memory", &ids[..50]));
    table.close();
    fixture.config.table.spec.caches.memory.rows = Some(60);
    fixture.config.table.spec.caches.ssd = None;
    assert!(misses_of(&fixture.open(), "memory", &ids[..50]) <= 1);
    assert!(!fixture.config.cache_file().exists());
}

#[test]
fn hot_rows_outlive_a_volume_that_goes_with_the_pod() {
    let volume = tempfile::tempdir().unwrap();
    let ssd = json!({"rows": 100, "directory": volume.path(), "storageClassName": "local"});
    let fixture =
        Fixture::full_size(json!({"dimension": 3, "caches": {"memory": {"rows": 100}, "ssd": ssd}}));
    let (table, hot) = (cold(&fixture, &Vec::from_iter(0..500)), Vec::from_iter(0..50));
    warm(&table, "memory", &hot);
    table.close();
    fs::remove_file(fixture.config.cache_file()).unwrap();
    assert!(misses_of(&fixture.open(), "memory", &hot) <= 1);
}

#[test]
fn a_file_of_a_newer_format_is_named_and_not_used() {
    let (fixture, ids) = preserved(500);
    let mut bytes = fs::read(fixture.config.cache_file()).unwrap();
    assert_eq!(&bytes[12..23], br#"{"format":1"#);
    bytes[22] = b'2';
    let checksum = crc_fast::crc32_iscsi(&bytes[12..4096]);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    fs::write(fixture.config.cache_file(), bytes).unwrap();
    let table = fixture.open();
    assert!(table.shard.status().paths["preload"].contains("format version 2"));
    assert_eq!(misses_of(&table, "ssd", &ids), 500);
}
