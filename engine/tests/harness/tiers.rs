//! What each tier promises by itself. `tier` is its name.

use embank_api::Code;
use embank_api::request::Write;
use embank_engine::Shard;
use serde_json::{Value, json};

use super::{Fixture, Table, update};

/// A table with that tier, and next to nothing in the memory tier unless it is that one.
pub fn with_tier(tier: &str, settings: Value) -> Fixture {
    let mut caches = json!({"memory": {"rows": 1}});
    caches[tier] = settings;
    Fixture::full_size(json!({"dimension": 3, "optimizer": {"learningRate": 1}, "caches": caches}))
}

pub fn rows_of(ids: &[i64]) -> Vec<f32> {
    ids.iter().flat_map(|&id| [id as f32, -id as f32, 0.5]).collect()
}

/// Checks the rows, and gives how many of them the tier missed.
#[track_caller]
pub fn misses_of(table: &Table, tier: &str, ids: &[i64]) -> u64 {
    let before = table.stats(tier).misses;
    assert!(table.get(ids) == rows_of(ids), "a row is wrong");
    table.stats(tier).misses - before
}

/// Leaves the rows in the store, and no trace of them in any cache.
pub fn cold(fixture: &Fixture, ids: &[i64]) -> Table {
    let table = fixture.open();
    table.put(ids, &rows_of(ids));
    table.checkpoint(0);
    drop(table);
    fixture.open()
}

/// The SSD tier leaves out what comes faster than it writes.
pub fn warm(table: &Table, tier: &str, hot: &[i64]) {
    super::eventually(|| misses_of(table, tier, hot) <= 1);
}

pub fn a_scan_leaves_the_hot_rows(tier: &str) {
    let misses_after_a_scan = |policy| {
        let (fixture, ids) =
            (with_tier(tier, json!({"rows": 1000, "policy": policy})), Vec::from_iter(0..20_500));
        let (table, (hot, others)) = (cold(&fixture, &ids), ids.split_at(500));
        (0..4).for_each(|_| warm(&table, tier, hot));
        match policy {
            // This side only shows that the test can fail, so it waits for the tier to take each row.
            "lru" => others[..6000].chunks(50).for_each(|ids| warm(&table, tier, ids)),
            _ => others.chunks(50).for_each(|ids| _ = misses_of(&table, tier, ids)),
        }
        let misses = misses_of(&table, tier, hot);
        // It still takes rows that keep coming.
        warm(&table, tier, &others[10_000..10_300]);
        misses
    };
    let misses = ["frequency", "lru"].map(misses_after_a_scan);
    assert!(misses[0] <= 25 && misses[1] >= 400, "{misses:?}");
}

pub fn a_full_tier_holds_the_shard_and_refuses_more(tier: &str) {
    let (mut fixture, ids) =
        (with_tier(tier, json!({"rows": 500, "policy": "full"})), Vec::from_iter(0..499));
    let table = cold(&fixture, &ids);
    assert_eq!((misses_of(&table, tier, &ids), table.shard.status().store.reads), (0, 0));

    let too_many = [
        Write::Put { ids: vec![0, 600, 601].into(), values: vec![9.0; 9].into() },
        update(&[0, 600, 601], &[9.0; 9]),
    ];
    for write in &too_many {
        let error = table.shard.write(write, None).unwrap_err();
        assert!(
            error.code == Code::TooLarge && error.message.contains("501") && error.message.contains("500"),
            "{error}"
        );
    }
    table.update(&[600, 0, 600], &[0.0; 9]);
    table.shard.write(&Write::Delete { ids: vec![600].into() }, None).unwrap();
    let ids = Vec::from_iter(0..500);
    table.put(&ids, &rows_of(&ids));
    table.checkpoint(1);
    assert_eq!((misses_of(&table, tier, &ids), table.stats(tier).evictions, table.rows()), (0, 0, 500));

    drop(table);
    fixture.config.table.spec = with_tier(tier, json!({"rows": 499, "policy": "full"})).config.table.spec;
    let error = Shard::open(fixture.config.clone()).err().unwrap();
    assert!(error.message.contains("holds 499 rows, but the shard has 500"), "{error}");
}

pub fn a_clean_restart_is_warm(tier: &str) {
    let (fixture, ids) = (with_tier(tier, json!({"rows": 3000})), Vec::from_iter(0..20_000));
    let (table, hot) = (cold(&fixture, &ids), &ids[7000..9500]);
    warm(&table, tier, hot);
    table.close();
    for _ in 0..2 {
        let table = fixture.open();
        assert!(misses_of(&table, tier, hot) <= 1 && table.shard.status().store.reads <= 1);
        // What the stop finds dirty is preserved too.
        table.update(hot, &vec![1.0; 3 * hot.len()]);
        table.update(hot, &vec![-1.0; 3 * hot.len()]);
        table.close();
    }
}

pub fn dirty_rows_are_counted(tier: &str) {
    let (fixture, ids) = (with_tier(tier, json!({"rows": 100})), Vec::from_iter(0..40));
    let table = fixture.open();
    table.update(&ids, &[1.0; 120]);
    table.update(&ids[..10], &[1.0; 30]);
    table.shard.write(&Write::Delete { ids: ids[35..].into() }, None).unwrap();
    assert_eq!(table.stats(tier).dirty_rows, 35);
    table.checkpoint(0);
    table.update(&ids[..10], &[1.0; 30]);
    assert_eq!(table.stats(tier).dirty_rows, 10);
}
