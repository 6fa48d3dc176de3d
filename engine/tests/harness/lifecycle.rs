//! What the model can't reach of expiry and admission. `caches` makes tiers of that many rows.

use embank_api::Code;
use embank_api::request::{Import, Write};
use embank_engine::Moment;
use serde_json::json;

use super::cases::{Caches, Pause};
use super::{Fixture, update};

pub fn a_row_written_during_the_scan_is_spared(caches: Caches) {
    let mut fixture = Fixture::new(json!({"dimension": 1, "expireAfter": "100s", "caches": caches(8)}));
    let pause = Pause::at(Moment::BeforeExpiry, &mut fixture);
    let (table, ids) = (fixture.open(), Vec::from_iter(0..400));
    table.put(&ids, &[1.0; 400]);
    table.shard.expire().unwrap();
    fixture.wait(200);
    std::thread::scope(|scope| {
        scope.spawn(|| table.shard.expire().unwrap());
        pause.wait();
        // These end up in the store, in the queue, and in each cache.
        let import = Import { ids: ids[..200].into(), values: vec![2.0; 200].into(), ..Import::default() };
        table.shard.write(&Write::Import(import), None).unwrap();
        table.put(&ids[200..230], &[2.0; 30]);
        table.update(&ids[230..234], &[0.0; 4]);
        // Reading a row doesn't keep it.
        table.get(&ids[234..236]);
        drop(pause);
    });
    assert_eq!(table.existing(&ids), &ids[..234]);
    assert_eq!((table.rows(), table.shard.status().store.expired_rows), (234, 166));
}

pub fn a_refused_or_repeated_update_is_not_counted(tier: &str) {
    let caches = json!({tier: {"rows": 2, "policy": "full"}});
    let fixture = Fixture::new(json!({"dimension": 1, "admission": {"minUpdates": 2}, "caches": caches}));
    let table = fixture.open();
    let send = |ids: &[i64], key| table.shard.write(&update(ids, &vec![1.0; ids.len()]), Some(key));
    send(&[1, 1, 2, 3], "a").unwrap();
    send(&[1, 1, 2, 3], "a").unwrap();
    assert_eq!(send(&[1], "a").unwrap_err().code, Code::KeyReused);
    assert_eq!(send(&[1, 2, 3, 4], "b").unwrap_err().code, Code::TooLarge);
    assert_eq!((table.rows(), table.shard.status().store.unadmitted_ids), (0, 3));
    send(&[1, 4], "c").unwrap();
    assert_eq!(table.existing(&[1, 2, 3, 4]), [1]);
}
