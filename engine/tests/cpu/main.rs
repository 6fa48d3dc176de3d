mod folder;
#[path = "../harness/mod.rs"]
mod harness;
mod recovery;

use embank_api::request::Write;
use embank_engine::Moment;
use harness::cases::Pause;
use harness::{Fixture, model};
use rand::prelude::*;
use serde_json::json;

cases!(|rows| json!({"memory": {"rows": rows}}));

#[test]
fn matches_a_plain_map() {
    model::run_seeds(
        24,
        |random| json!({"memory": {"rows": ([1, 2, 7, 40, 400].choose(random)), "policy": (["frequency", "lru"].choose(random))}}),
    );
}

#[test]
fn matches_a_plain_map_with_large_batches() {
    model::run_large(json!({"memory": {"rows": 20_000}}), 8, "rowwiseAdagrad", 30_000, 40_000);
    model::run_large(json!({}), 5, "adagrad", 50_000, 150_000);
}

#[test]
fn a_slow_lookup_caches_nothing_stale() {
    for (delete, write_back) in [(false, false), (false, true), (true, false), (true, true)] {
        let spec =
            json!({"dimension": 1, "initializer": {"type": "constant"}, "caches": {"memory": {"rows": 1}}});
        let mut fixture = Fixture::new(spec);
        let pause = Pause::at(Moment::BeforeFill, &mut fixture);
        let table = fixture.open();
        table.put(&[1, 2], &[1.0, 1.0]);
        table.checkpoint(0);
        std::thread::scope(|scope| {
            scope.spawn(|| table.get(&[1]));
            pause.wait();
            match delete {
                true => table.shard.write(&Write::Delete { ids: vec![1].into() }, None).unwrap(),
                false => table.put(&[1, 2], &[2.0, 2.0]),
            }
            if write_back {
                table.checkpoint(1);
            }
            drop(pause);
        });
        assert_eq!(table.get(&[1]), [if delete { 0.0 } else { 2.0 }]);
    }
}

#[test]
fn initial_rows_never_change() {
    let fixture = Fixture::new(json!({"dimension": 3, "initializer": {"seed": 7}}));
    assert_eq!(
        fixture.open().get(&[0, -1]),
        [0.012711886, 0.019576091, -0.005426299, -0.013913102, 0.031007845, -0.019061197]
    );
}

#[test]
fn initial_rows_are_uniform_and_unrelated() {
    let rows = |seed: i64| {
        let fixture =
            Fixture::full_size(json!({"dimension": 10, "initializer": {"low": -1, "high": 1, "seed": seed}}));
        fixture.open().get(&Vec::from_iter(0..10_000))
    };
    let (first, second) = (rows(0), rows(1));
    let mut counts = [0_i32; 10];
    first.iter().for_each(|value| counts[((value + 1.0) * 5.0) as usize] += 1);
    assert!(counts.iter().all(|count| (count - 10_000).abs() < 400), "{counts:?}");
    // Another seed, the next column and the next id.
    for other in [&second[..], &first[1..], &first[10..]] {
        let covariance = first.iter().zip(other).map(|(a, b)| a * b).sum::<f32>() / other.len() as f32;
        assert!(covariance.abs() < 0.005, "{covariance}");
    }
}

#[test]
fn a_size_covers_the_index_and_hot_rows_stay() {
    let fixture = Fixture::full_size(json!({"dimension": 64, "caches": {"memory": {"size": "1Mi"}}}));
    let table = fixture.open();
    let hot = Vec::from_iter(0..500);
    table.put(&hot, &vec![1.0; 500 * 64]);
    for start in (1000..21_000).step_by(500) {
        table.get(&hot);
        table.put(&Vec::from_iter(start..start + 500), &vec![1.0; 500 * 64]);
    }
    let before = table.shard.status().caches["memory"];
    table.get(&hot);
    assert_eq!(table.shard.status().caches["memory"].misses, before.misses);
    assert!(before.bytes <= 1 << 20 && before.rows * 285 >= 1 << 20, "{before:?}");
}

#[test]
fn a_prefetched_row_is_a_hit() {
    let fixture = Fixture::new(json!({"dimension": 1}));
    let table = fixture.open();
    table.put(&[1], &[1.0]);
    table.shard.close().unwrap();
    drop(table);
    let table = fixture.open();
    table.shard.prefetch(&[1, 2]).unwrap();
    harness::eventually(|| table.shard.status().caches["memory"].rows == 1);
    assert_eq!((table.get(&[1]), table.shard.status().caches["memory"].misses), (vec![1.0], 0));
}
