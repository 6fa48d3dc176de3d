mod folder;
#[path = "../harness/mod.rs"]
mod harness;
mod lifecycle;
mod recovery;
mod ssd;

use embank_api::request::Write;
use embank_engine::Moment;
use harness::cases::Pause;
use harness::{Fixture, model};
use serde_json::json;

cases!(|rows| json!({"memory": {"rows": rows}}));
cases!(|rows| json!({"memory": {"rows": rows}}); maths: halves_round_to_nearest_and_keep_small_steps,
    adam_counts_steps_for_each_row_unless_told);
cases!("memory"; tiers: a_scan_leaves_the_hot_rows, a_full_tier_holds_the_shard_and_refuses_more,
    a_clean_restart_is_warm, dirty_rows_are_counted);
cases!(|rows| json!({"memory": {"rows": rows}}); lifecycle: a_row_written_during_the_scan_is_spared);
cases!("memory"; lifecycle: a_refused_or_repeated_update_is_not_counted);
cases!(|rows| json!({"memory": {"rows": rows}, "ssd": {"rows": 4 * rows}}); serving:
    a_checkpoint_is_served_alike_by_any_shards_and_caches, bad_parts_are_refused_and_no_file_changes,
    int8_takes_flat_and_extreme_rows);
cases!("memory"; serving: a_new_version_starts_warm_beside_the_old, a_full_tier_holds_a_version_or_refuses_it);

#[test]
fn matches_a_plain_map() {
    model::run_seeds(20, |_, random| json!({"memory": model::any_tier(random, &[1, 2, 7, 40, 400])}));
}

#[test]
fn matches_a_plain_map_with_large_batches() {
    model::run_large(json!({"memory": {"rows": 20_000}}), 8, "rowwiseAdagrad", 30_000, 40_000);
    model::run_large(json!({}), 5, "adagrad", 50_000, 150_000);
}

#[test]
fn a_slow_lookup_caches_nothing_stale() {
    for (delete, write_back) in [(false, false), (false, true), (true, false), (true, true)] {
        let caches = json!({"memory": {"rows": 1}, "ssd": {"rows": 1, "policy": "lru"}});
        let spec = json!({"dimension": 1, "initializer": {"type": "constant"}, "caches": caches});
        let mut fixture = Fixture::new(spec);
        let pause = Pause::at(Moment::BeforeFill, &mut fixture);
        let table = fixture.open();
        table.put(&[1, 2], &[1.0, 1.0]);
        table.checkpoint(0);
        // A crash leaves every cache empty.
        drop(table);
        let table = fixture.open();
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
fn normal_rows_have_their_quantiles() {
    // The share of numbers below the mean plus that many deviations.
    let normal = [
        (-3.5, 0.000_232_6),
        (-2.0, 0.022_75),
        (-1.0, 0.158_655),
        (0.0, 0.5),
        (0.5, 0.691_462),
        (3.0, 0.998_65),
    ];
    for (kind, cut) in [("normal", 0.0), ("truncatedNormal", 0.022_75)] {
        let initializer = json!({"type": kind, "mean": 1, "std": 2});
        let numbers = Fixture::full_size(json!({"dimension": 100, "initializer": initializer}))
            .open()
            .get(&Vec::from_iter(0..10_000));
        for (deviations, share) in normal {
            let expected = ((share - cut) / (1.0_f64 - 2.0 * cut)).clamp(0.0, 1.0);
            let found =
                numbers.iter().filter(|&&number| number < 1.0 + 2.0 * deviations).count() as f64 / 1e6;
            let slack = 4.0 * (expected * (1.0 - expected) / 1e6).sqrt();
            assert!((found - expected).abs() <= slack, "{kind} at {deviations}: {found}, not {expected}");
        }
    }
    let fixture = Fixture::new(json!({"dimension": 3, "initializer": {"type": "normal", "seed": 7}}));
    assert_eq!(fixture.open().get(&[0]), [0.016211608, 0.025612354, -0.006821961]);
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
    let fixture = Fixture::new(json!({"dimension": 1, "caches": {"memory": {"rows": 2}}}));
    let table = fixture.open();
    table.put(&[1, 3, 4], &[1.0; 3]);
    table.checkpoint(0);
    drop(table);
    let table = fixture.open();
    table.shard.prefetch(&[1, 2]).unwrap();
    harness::eventually(|| table.shard.status().caches["memory"].rows == 1);
    assert_eq!((table.get(&[1]), table.shard.status().caches["memory"].misses), (vec![1.0], 0));
}
