//! The journal: what a crash keeps, and what damage is noticed.

use std::fs;

use embank_api::Code;
use embank_api::spec::Durability;
use embank_engine::{Shard, durable};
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

#[test]
fn a_torn_last_entry_is_dropped_and_the_journal_goes_on() {
    let fixture = counter();
    let (journal, entry) = crashed_after_three(&fixture);
    for kept in (2 * entry..3 * entry - 64).step_by(23) {
        for zero_filled in [false, true] {
            let mut torn = journal[..kept].to_vec();
            torn.resize(if zero_filled { journal.len() } else { kept }, 0);
            fs::write(fixture.path("journal/1.log"), torn).unwrap();
            fixture.open().update(&[1], &[-10.0]);
            assert_eq!(fixture.open().get(&[1]), [12.0]);
        }
    }
}

#[test]
fn damage_to_an_acknowledged_entry_is_refused() {
    let fixture = counter();
    let (journal, entry) = crashed_after_three(&fixture);
    for at in (entry..2 * entry - 64).step_by(7) {
        let mut damaged = journal.clone();
        damaged[at] ^= 4;
        fs::write(fixture.path("journal/1.log"), &damaged).unwrap();
        assert_eq!(Shard::open(fixture.config.clone()).err().unwrap().code, Code::Corrupt);
        assert_eq!(fs::read(fixture.path("journal/1.log")).unwrap(), damaged);
    }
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
