//! The journal: what a crash keeps, and what damage is noticed.

use std::fs;

use embank_api::Code;
use embank_api::spec::Durability;
use embank_engine::{Shard, durable};
use rand::prelude::*;
use serde_json::json;

use crate::harness::{Fixture, eventually, update};

fn counter() -> Fixture {
    Fixture::new(
        json!({"dimension": 1, "initializer": {"type": "constant"}, "optimizer": {"learningRate": 1}}),
    )
}

/// Leaves a journal of three updates, and gives its bytes and the length of one entry.
fn crashed_after_three(fixture: &Fixture) -> (Vec<u8>, usize) {
    let table = fixture.open();
    (0..3).for_each(|_| table.update(&[1], &[-1.0]));
    let journal = fs::read(fixture.path("journal/1.log")).unwrap();
    let entry = journal.len() / 3;
    (journal, entry)
}

/// Where the bytes that an entry's checksums cover end.
fn meaningful(entry: &[u8]) -> usize {
    entry.iter().rposition(|&byte| byte != 0).unwrap() + 1
}

#[test]
fn a_torn_last_entry_is_dropped_and_the_journal_goes_on() {
    let fixture = counter();
    let table = fixture.open();
    (0..2).for_each(|_| table.update(&[1], &[-1.0]));
    // As it is until the third entry has been synced.
    let watermark = fs::read(fixture.path("journal/synced")).unwrap();
    table.update(&[1], &[-1.0]);
    drop(table);
    let journal = fs::read(fixture.path("journal/1.log")).unwrap();
    for kept in (journal.len() / 3 * 2..meaningful(&journal)).step_by(23) {
        for zero_filled in [false, true] {
            let mut torn = journal[..kept].to_vec();
            torn.resize(if zero_filled { journal.len() } else { kept }, 0);
            fs::write(fixture.path("journal/1.log"), torn).unwrap();
            fs::write(fixture.path("journal/synced"), &watermark).unwrap();
            fixture.open().update(&[1], &[-10.0]);
            assert_eq!(fixture.open().get(&[1]), [12.0]);
        }
    }
}

#[test]
fn damage_to_any_acknowledged_entry_is_refused() {
    let fixture = counter();
    let (journal, entry) = crashed_after_three(&fixture);
    let random = &mut StdRng::seed_from_u64(0);
    for round in 0..90 {
        let (mut damaged, at) =
            (journal.clone(), round % 3 * entry + random.random_range(0..meaningful(&journal[..entry])));
        match round % 5 {
            0 => damaged.truncate(at),
            1 => damaged.truncate(at / entry * entry),
            _ => damaged[at] ^= 1 << random.random_range(0..8),
        }
        fs::write(fixture.path("journal/1.log"), &damaged).unwrap();
        assert_eq!(Shard::open(fixture.config.clone()).err().unwrap().code, Code::Corrupt, "round {round}");
        assert_eq!(fs::read(fixture.path("journal/1.log")).unwrap(), damaged);
    }
}

#[test]
fn without_its_watermark_later_entries_still_show_damage() {
    let fixture = counter();
    let (mut journal, entry) = crashed_after_three(&fixture);
    fs::write(fixture.path("journal/synced"), [0xff; 24]).unwrap();
    journal[entry + 20] ^= 1;
    fs::write(fixture.path("journal/1.log"), &journal).unwrap();
    assert_eq!(Shard::open(fixture.config.clone()).err().unwrap().code, Code::Corrupt);
    journal[entry + 20] ^= 1;
    fs::write(fixture.path("journal/1.log"), &journal).unwrap();
    assert_eq!(fixture.open().get(&[1]), [3.0]);
}

#[test]
fn a_damaged_journal_is_given_up_only_on_request_and_in_a_new_epoch() {
    let fixture = counter();
    let table = fixture.open();
    table.update(&[1], &[-1.0]);
    let (saved, before) = (table.checkpoint(0), table.shard.epoch().number);
    table.update(&[1], &[-1.0]);
    drop(table);
    fs::remove_file(fixture.path("journal/2.log")).unwrap();
    assert_eq!(Shard::open(fixture.config.clone()).err().unwrap().code, Code::Corrupt);
    fs::write(fixture.path("discard-journal"), "").unwrap();
    let table = fixture.open();
    assert!(table.shard.epoch().admit(Some(before)).unwrap_err().message.contains(saved.as_str()));
    table.update(&[1], &[-10.0]);
    drop(table);
    assert_eq!(fixture.open().get(&[1]), [11.0]);
}

#[test]
fn a_replay_uses_the_hyperparameters_of_the_time() {
    let mut fixture = counter();
    crashed_after_three(&fixture);
    fixture.config.table.spec.optimizer.learning_rate = 100.0;
    let table = fixture.open();
    table.update(&[1], &[-1.0]);
    assert_eq!(table.get(&[1]), [103.0]);
}

#[test]
fn the_journal_is_bounded_and_retry_keys_outlive_its_trims() {
    let mut fixture = counter();
    fixture.config.tuning.journal_bytes = 4096;
    let table = fixture.open();
    let first = update(&[1], &[-1000.0]);
    table.shard.write(&first, Some("first")).unwrap();
    for _ in 0..300 {
        table.update(&[1], &[-1.0]);
        let files = durable::list(&fixture.path("journal")).unwrap();
        let bytes: u64 = files.iter().filter_map(|(_, path)| Some(fs::metadata(path).ok()?.len())).sum();
        assert!(bytes < 3 * 4096, "{files:?}");
    }
    drop(table);
    let table = fixture.open();
    table.shard.write(&first, Some("first")).unwrap();
    assert_eq!(table.shard.write(&update(&[1], &[5.0]), Some("first")).unwrap_err().code, Code::KeyReused);
    assert_eq!(table.get(&[1]), [1300.0]);
}

#[test]
fn an_invalid_write_changes_nothing_and_spends_no_key() {
    let fixture = counter();
    let table = fixture.open();
    for gradients in [&[1.0, f32::NAN][..], &[1.0, f32::INFINITY], &[1.0]] {
        assert_eq!(
            table.shard.write(&update(&[1, 2], gradients), Some("key")).unwrap_err().code,
            Code::InvalidRequest
        );
    }
    table.shard.write(&update(&[2], &[-1.0]), Some("key")).unwrap();
    drop(table);
    assert_eq!(fixture.open().get(&[1, 2]), [0.0, 1.0]);
}

#[test]
fn without_a_journal_a_crash_is_announced() {
    let mut fixture = counter();
    fixture.config.table.spec.durability = Durability::Checkpoint;
    let table = fixture.open();
    table.update(&[1], &[-1.0]);
    let (saved, before) = (table.checkpoint(0), table.shard.epoch().number);
    table.update(&[1], &[-1.0]);
    drop(table);
    // Turning the journal on afterwards doesn't hide the loss.
    fixture.config.table.spec.durability = Durability::Journal;
    let table = fixture.open();
    assert_eq!(table.get(&[1]), [1.0]);
    let refusal = table.shard.epoch().admit(Some(before)).unwrap_err();
    assert!(refusal.code == Code::RolledBack && refusal.message.contains(saved.as_str()));
}

#[test]
fn a_store_that_takes_no_rows_refuses_writes_and_loses_none() {
    let fixture = Fixture::new(json!({"dimension": 1, "caches": {"memory": {"rows": 1}}}));
    let table = fixture.open();
    fs::rename(fixture.path("live"), fixture.path("away")).unwrap();
    let ids = Vec::from_iter(0..1000);
    table.put(&ids, &[1.0; 1000]);
    eventually(|| table.shard.write(&update(&[], &[]), None).is_err_and(|error| error.code.is_retryable()));
    assert_eq!(table.get(&ids), [1.0; 1000]);
    fs::rename(fixture.path("away"), fixture.path("live")).unwrap();
    eventually(|| table.shard.write(&update(&[], &[]), None).is_ok());
    table.shard.close().unwrap();
    drop(table);
    assert_eq!(fixture.open().get(&ids), [1.0; 1000]);
}
