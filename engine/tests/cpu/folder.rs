//! A data folder opens only for its own table, once, and a checkpoint fits any number of shards.

use embank_api::Code;
use embank_api::key::Key;
use embank_api::request::Lookup;
use embank_api::spec::OptimizerKind;
use embank_engine::{Folder, Seed, Shard, ShardConfig};
use serde_json::json;

use crate::harness::Fixture;

#[test]
fn a_folder_is_open_once() {
    let fixture = Fixture::new(json!({"dimension": 1}));
    let first = fixture.open();
    assert_eq!(Shard::open(fixture.config.clone()).err().unwrap().code, Code::Conflict);
    drop(first);
    fixture.open();
}

#[test]
fn another_table_is_refused_with_both_values() {
    let fixture = Fixture::new(json!({"dimension": 2}));
    fixture.open().put(&[1], &[1.0, 2.0]);
    let refusal = |change: fn(&mut ShardConfig)| {
        let mut config = fixture.config.clone();
        change(&mut config);
        Shard::open(config).err().unwrap().message
    };
    assert!(refusal(|config| config.table.spec.dimension = 3).contains("dimension 2, but the table has 3"));
    assert!(refusal(|config| config.table.spec.shards = 2).contains("shards 1, but the table has 2"));
    let optimizer = refusal(|config| config.table.spec.optimizer.kind = OptimizerKind::Adagrad);
    assert!(optimizer.contains(r#""sgd", but the table has "adagrad""#));
    let seed = refusal(|config| config.table.spec.initializer.seed = 9);
    assert!(seed.contains(r#""seed":0"#) && seed.contains(r#""seed":9"#));
    let uid = refusal(|config| config.table.identity.uid = "other".into());
    assert!(uid.contains("default/t/standalone") && uid.contains("default/t/other"));

    let state = std::fs::read_to_string(fixture.path("state.json")).unwrap();
    std::fs::write(fixture.path("state.json"), state.replace(r#""format": 1"#, r#""format": 2"#)).unwrap();
    assert!(refusal(|_| {}).contains("format version 2, but this Embank reads version 1"));
    std::fs::write(fixture.path("state.json"), state).unwrap();

    // Spelling a default out changes nothing.
    let mut config = fixture.config.clone();
    config.table.spec.initializer.low = Some(-0.05);
    assert_eq!(Shard::open(config).unwrap().status().rows, 1);
}

#[test]
fn a_folder_with_a_part_missing_is_never_an_empty_table() {
    for part in ["state.json", "journal/1.log", "journal/1.keys", "base-1", ""] {
        let fixture = Fixture::new(json!({"dimension": 1}));
        fixture.open().put(&[1], &[1.0]);
        embank_engine::durable::remove(&fixture.path(part)).unwrap();
        assert_eq!(Shard::open(fixture.config.clone()).err().unwrap().code, Code::Corrupt, "{part}");
    }
}

#[test]
fn a_checkpoint_splits_among_shards() {
    let source = Fixture::new(json!({"dimension": 1}));
    let table = source.open();
    let ids = Vec::from_iter(0..300);
    table.put(&ids, &Vec::from_iter(ids.iter().map(|&id| id as f32)));
    let part = source.path(&format!("checkpoints/{}", table.checkpoint(0)));

    let mut target = Fixture::new(json!({"dimension": 1, "shards": 3}));
    for shard in 0..3 {
        target.config.shard = shard;
        Folder::lock(&target.config)
            .unwrap()
            .create(Some(Seed { origin: "o".into(), parts: vec![part.clone()] }))
            .unwrap();
        let (own, foreign): (Vec<i64>, Vec<i64>) = ids.iter().partition(|&&id| Key::of(id).shard(3) == shard);
        let table = target.open();
        assert_eq!(
            (table.get(&own), table.rows()),
            (own.iter().map(|&id| id as f32).collect(), own.len() as u64)
        );
        assert_eq!(table.read(&Lookup::of(&foreign)).unwrap_err().code, Code::WrongShard);
    }
}
