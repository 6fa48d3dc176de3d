//! Faults that users of other embedding stores have met. `caches` makes tiers of that many rows.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use embank_api::request::{Import, Lookup, Missing, Write};
use embank_engine::Moment;
use parking_lot::Mutex;
use rand::prelude::*;
use serde_json::{Value, json};

use super::{AWKWARD_IDS, Fixture, checkpoint_id};

pub type Caches = fn(u32) -> Value;

/// Defines a test for each case.
#[macro_export]
macro_rules! cases {
    ($caches:expr) => {
        $crate::cases!($caches; cases: no_row_is_foreign_or_mixed, the_newest_value_outlives_a_paused_write_back,
            lookups_store_nothing, awkward_ids_keep_their_own_rows, repeats_take_one_step_and_no_step_is_lost,
            a_checkpoint_holds_nothing_written_after_its_cut, no_tier_keeps_a_value_from_after_the_checkpoint,
            a_prefetched_row_shows_a_later_update, an_import_wins_over_every_tier_under_lookups);
    };
    ($caches:expr; $module:ident: $($name:ident),+) => {$(
        #[test]
        fn $name() {
            $crate::harness::$module::$name($caches);
        }
    )+};
}

/// Keeps the first thread that reaches a moment there, until this is dropped.
pub struct Pause {
    reached: Receiver<()>,
    _resume: Sender<()>,
}

impl Pause {
    pub fn at(moment: Moment, fixture: &mut Fixture) -> Self {
        let ((arrive, reached), (resume, resumed)) = (channel(), channel());
        let once = Mutex::new(Some((arrive, resumed)));
        fixture.config.observer = Arc::new(move |now| {
            let first = once.lock().take_if(|_| now == moment);
            if let Some((arrive, resumed)) = first {
                let _ = (arrive.send(()), resumed.recv());
            }
        });
        Self { reached, _resume: resume }
    }

    pub fn wait(&self) {
        self.reached.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
    }
}

pub fn no_row_is_foreign_or_mixed(caches: Caches) {
    let mut fixture = Fixture::new(json!({"dimension": 16, "caches": caches(64)}));
    fixture.config.tuning.run_bytes *= 10;
    let table = fixture.open();
    let row =
        |id: i64, version: f32| (0..16).map(move |column| (id * 16 + column) as f32 + version * 200_000.0);
    std::thread::scope(|scope| {
        for thread in 0..16 {
            let table = &table;
            scope.spawn(move || {
                let mut random = StdRng::seed_from_u64(thread);
                for round in 0..30 {
                    let spread = if round % 2 == 0 { 100 } else { 10_000 };
                    let ids: Vec<i64> = (0..60).map(|_| random.random_range(0..spread)).collect();
                    table.put(
                        &ids[..40],
                        &Vec::from_iter(ids[..40].iter().flat_map(|&id| row(id, 1.0 + round as f32))),
                    );
                    let found = table.read(&Lookup { missing: Missing::Zeros, ..Lookup::of(&ids) }).unwrap();
                    for (position, (&id, found)) in ids.iter().zip(found.chunks(16)).enumerate() {
                        let whole = row(id, (found[0] / 200_000.0).floor()).eq(found.iter().copied());
                        assert!(whole || (position >= 40 && found == [0.0; 16]), "id {id} read as {found:?}");
                    }
                }
            });
        }
    });
}

pub fn the_newest_value_outlives_a_paused_write_back(caches: Caches) {
    let mut fixture =
        Fixture::new(json!({"dimension": 1, "optimizer": {"learningRate": 1}, "caches": caches(2)}));
    let pause = Pause::at(Moment::BeforeWriteBack, &mut fixture);
    let table = fixture.open();
    let ids = Vec::from_iter(0..130);
    table.put(&ids, &[10.0; 130]);
    pause.wait();
    table.update(&ids[..40], &[1.0; 40]);
    let expected = [[9.0; 40].as_slice(), &[10.0; 90]].concat();
    assert_eq!(table.get(&ids), expected);
    drop(pause);
    table.checkpoint(0);
    assert_eq!(table.get(&ids), expected);
    drop(table);
    assert_eq!(fixture.open().get(&ids), expected);
}

pub fn lookups_store_nothing(caches: Caches) {
    let fixture = Fixture::full_size(json!({"dimension": 2, "caches": caches(8)}));
    let table = fixture.open();
    table.put(&[-1], &[1.0, 2.0]);
    let contents = |number| {
        let files = table.shard.local_checkpoint(&table.checkpoint(number)).unwrap().files;
        Vec::from_iter(
            files
                .into_iter()
                .filter(|(name, _)| name.ends_with(".sst"))
                .map(|(_, path)| std::fs::read(path).unwrap()),
        )
    };
    let (before, unseen) = (contents(0), Vec::from_iter(0..100_000));
    assert_eq!(table.get(&unseen), table.get(&unseen));
    assert_eq!((contents(1), table.rows(), table.get(&[-1])), (before, 1, vec![1.0, 2.0]));
    assert!(table.read(&Lookup { missing: Missing::Error, ..Lookup::of(&[5]) }).is_err());
}

pub fn awkward_ids_keep_their_own_rows(caches: Caches) {
    for cached_rows in [1, 100] {
        let fixture = Fixture::new(
            json!({"dimension": 1, "optimizer": {"learningRate": 1}, "caches": caches(cached_rows)}),
        );
        let values = Vec::from_iter((1..=AWKWARD_IDS.len()).map(|number| number as f32));
        let table = fixture.open();
        table.put(&AWKWARD_IDS, &vec![0.0; values.len()]);
        table.update(&AWKWARD_IDS, &Vec::from_iter(values.iter().map(|value| -value)));
        assert_eq!(table.get(&AWKWARD_IDS), values);
        drop(table);
        let table = fixture.open();
        assert_eq!(table.get(&AWKWARD_IDS), values);
        let copy = fixture.restored(&table.checkpoint(0));
        let copy = copy.open();
        assert_eq!((copy.get(&AWKWARD_IDS), copy.rows()), (values, AWKWARD_IDS.len() as u64));
    }
}

pub fn repeats_take_one_step_and_no_step_is_lost(caches: Caches) {
    let spec = |optimizer| {
        let optimizer = json!({"type": optimizer, "learningRate": 1});
        Fixture::new(
            json!({"dimension": 1, "initializer": {"type": "constant"}, "optimizer": optimizer, "caches": caches(1)}),
        )
    };
    let adagrad = spec("adagrad");
    let table = adagrad.open();
    table.update(&[7, 7, 7], &[1.0, 1.0, 2.0]);
    assert_eq!(table.get(&[7]), [-1.0]);

    let sgd = spec("sgd");
    let table = sgd.open();
    std::thread::scope(|scope| {
        for other in [1, 2] {
            let table = &table;
            scope.spawn(move || (0..1000).for_each(|_| table.update(&[7, other], &[0.25, 1.0])));
        }
    });
    assert_eq!(table.get(&[7, 1, 2]), [-500.0, -1000.0, -1000.0]);
}

pub fn a_checkpoint_holds_nothing_written_after_its_cut(caches: Caches) {
    let mut fixture =
        Fixture::new(json!({"dimension": 1, "optimizer": {"learningRate": 1}, "caches": caches(16)}));
    let pause = Pause::at(Moment::BeforeSweep, &mut fixture);
    let table = fixture.open();
    let ids = Vec::from_iter(0..40);
    table.put(&ids, &[5.0; 40]);
    table.update(&ids, &[1.0; 40]);
    table.shard.begin_checkpoint(&checkpoint_id(0)).unwrap();
    pause.wait();
    table.update(&ids[..20], &[1.0; 20]);
    table.put(&ids[20..30], &[0.5; 10]);
    table.shard.write(&Write::Delete { ids: ids[30..35].into() }, None).unwrap();
    table.put(&[99], &[1.0]);
    let live = table.get(&ids);
    drop(pause);
    table.shard.local_checkpoint(&checkpoint_id(0)).unwrap();
    let copy = fixture.restored(&checkpoint_id(0));
    let copy = copy.open();
    assert_eq!((copy.get(&ids), copy.rows()), (vec![4.0; 40], 40));
    assert_eq!(
        (&live[..30], table.get(&ids), table.rows()),
        (&[[3.0; 10], [3.0; 10], [0.5; 10]].concat()[..], live.clone(), 36)
    );
}

/// Puts the folder of a checkpoint in the place of a shard that has gone on, beside its cache file.
pub fn no_tier_keeps_a_value_from_after_the_checkpoint(caches: Caches) {
    let fixture =
        Fixture::new(json!({"dimension": 1, "optimizer": {"learningRate": 1}, "caches": caches(16)}));
    let (table, ids) = (fixture.open(), Vec::from_iter(0..300));
    table.put(&ids, &[5.0; 300]);
    table.update(&ids, &[1.0; 300]);
    let copy = fixture.restored(&table.checkpoint(0));
    table.update(&ids, &[1.0; 300]);
    assert_eq!(table.get(&ids), [3.0; 300]);
    table.close();
    std::fs::copy(fixture.config.cache_file(), copy.config.cache_file()).unwrap();
    let table = copy.open();
    assert_eq!((table.get(&ids), table.rows()), (vec![4.0; 300], 300));
    assert!(table.shard.status().paths["preload"].contains("other rows"));
}

pub fn a_prefetched_row_shows_a_later_update(caches: Caches) {
    let fixture =
        Fixture::new(json!({"dimension": 1, "optimizer": {"learningRate": 1}, "caches": caches(8)}));
    let table = fixture.open();
    table.put(&Vec::from_iter(0..400), &[0.0; 400]);
    for step in 0..400 {
        let batch = Vec::from_iter((0..8).map(|at| step * 8 % 400 + at));
        table.shard.prefetch(&batch).unwrap();
        table.update(&batch, &[-1.0; 8]);
        assert_eq!(table.get(&batch), [(step / 50 + 1) as f32; 8]);
    }
}

pub fn an_import_wins_over_every_tier_under_lookups(caches: Caches) {
    let fixture =
        Fixture::new(json!({"dimension": 1, "optimizer": {"learningRate": 1}, "caches": caches(64)}));
    let (table, ids) = (fixture.open(), Vec::from_iter(0..200));
    let done = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut before = vec![f32::MIN; 200];
            while !done.load(std::sync::atomic::Ordering::Relaxed) {
                let now = table.get(&ids);
                assert!(now.iter().zip(&before).all(|(now, before)| now >= before), "a row went back");
                before = now;
            }
        });
        let rounds = (1..8).map(|round| {
            let values = vec![10.0 * round as f32; 200].into();
            table
                .shard
                .write(&Write::Import(Import { ids: ids[..].into(), values, ..Import::default() }), None)
                .unwrap();
            table.update(&ids[..150], &[-1.0; 150]);
            table.get(&ids) == [&[10.0 * round as f32 + 1.0; 150][..], &[10.0 * round as f32; 50]].concat()
        });
        let wrong = rounds.filter(|right| !right).count();
        done.store(true, std::sync::atomic::Ordering::Relaxed);
        assert_eq!(wrong, 0);
    });
    drop(table);
    let table = fixture.open();
    assert_eq!((table.get(&[0, 199]), table.rows()), (vec![71.0, 70.0], 200));
}
