//! The GPU tier, on a card or on the emulator in tests/gpu-emulator. Without either, these fail.

#[path = "../harness/mod.rs"]
mod harness;
mod preserving;

use harness::{Fixture, model};
use rand::prelude::*;
use serde_json::json;

cases!(|rows| json!({"gpu": {"rows": rows}, "memory": {"rows": rows}}));
cases!(|rows| json!({"gpu": {"rows": rows}}); maths: halves_round_to_nearest_and_keep_small_steps,
    adam_counts_steps_for_each_row_unless_told);
cases!("gpu"; tiers: a_scan_leaves_the_hot_rows, a_full_tier_holds_the_shard_and_refuses_more,
    a_clean_restart_is_warm, dirty_rows_are_counted);
cases!(|rows| json!({"gpu": {"rows": rows}, "memory": {"rows": rows}}); lifecycle: a_row_written_during_the_scan_is_spared);
cases!("gpu"; lifecycle: a_refused_or_repeated_update_is_not_counted);
cases!(|rows| json!({"gpu": {"rows": rows}, "memory": {"rows": rows}, "ssd": {"rows": 4 * rows}}); serving:
    a_checkpoint_is_served_alike_by_any_shards_and_caches, bad_parts_are_refused_and_no_file_changes,
    int8_takes_flat_and_extreme_rows);
cases!("gpu"; serving: a_new_version_starts_warm_beside_the_old, a_full_tier_holds_a_version_or_refuses_it);

mod over_an_ssd {
    use super::*;

    cases!(|rows| json!({"gpu": {"rows": rows}, "memory": {"rows": rows}, "ssd": {"rows": 4 * rows}}));
}

#[test]
fn matches_a_plain_map() {
    model::run_seeds(20, |seed, random| {
        json!({
            "gpu": model::any_tier(random, &[1, 3, 20, 100, 400]),
            "memory": model::any_tier(random, &[1, 7, 400]),
            "ssd": (seed >= 10).then(|| model::any_tier(random, &[1, 30, 400])),
        })
    });
}

#[test]
fn halves_round_as_on_the_cpu() {
    for (dtype, dimension) in [("float16", 8), ("float16", 7), ("bfloat16", 40)] {
        let rows = |caches| {
            let spec = json!({"dimension": dimension, "dtype": dtype, "initializer": {"type": "normal", "std": 0.0001}, "caches": caches});
            let fixture = Fixture::full_size(spec);
            let (table, ids, mut random) =
                (fixture.open(), Vec::from_iter(-20..20), StdRng::seed_from_u64(0));
            let mut seen = Vec::new();
            for scale in [1e-4, 1e-2, 1.0, 1e8] {
                seen.extend(table.get(&ids));
                table.update(
                    &ids,
                    &Vec::from_iter((0..40 * dimension).map(|_| scale * random.random_range(-1.0..1.0))),
                );
            }
            [seen, table.get(&ids)]
        };
        assert_eq!(rows(json!({"gpu": {"rows": 30}})), rows(json!({})));
    }
}

#[test]
fn matches_a_plain_map_with_large_batches() {
    model::run_large(json!({"gpu": {"size": "1Mi"}, "memory": {"rows": 3000}}), 7, "adagrad", 20_000, 10_000);
    model::run_large(json!({"gpu": {"rows": 5000}}), 8, "rowwiseAdagrad", 20_000, 20_000);
}

#[test]
fn hot_rows_stay_and_a_prefetched_row_is_a_hit() {
    let fixture = Fixture::full_size(json!({"dimension": 4, "caches": {"gpu": {"rows": 1000}}}));
    let table = fixture.open();
    let stats = || table.shard.status().caches["gpu"];
    table.put(&Vec::from_iter(0..9000), &vec![1.0; 9000 * 4]);
    let hot = Vec::from_iter(0..200);
    table.shard.prefetch(&hot).unwrap();
    harness::eventually(|| stats().rows == 200);
    for start in (1000..9000).step_by(100) {
        table.get(&hot);
        table.get(&Vec::from_iter(start..start + 100));
    }
    assert_eq!((stats().misses, stats().rows), (8000, 1000));
}

/// Too large for the emulator, which skips this module by name.
mod on_a_card {
    use super::*;

    #[test]
    fn matches_a_plain_map_with_batches_that_fill_the_card() {
        model::run_large(json!({"gpu": {"size": "2Gi"}}), 4, "sgd", 50_000, 200_000);
        model::run_large(json!({"gpu": {"rows": 10_000}}), 64, "rowwiseAdagrad", 40_000, 30_000);
    }

    #[test]
    fn slots_past_4_gib_keep_their_rows() {
        const ROWS: i64 = 300_000;
        let spec = json!({
            "dimension": 4096,
            "durability": "checkpoint",
            "initializer": {"type": "constant"},
            "optimizer": {"learningRate": 1},
            "caches": {"gpu": {"size": "6Gi"}},
        });
        let fixture = Fixture::full_size(spec);
        let table = fixture.open();
        let rows = |ids: &[i64], factor: f32| {
            Vec::from_iter(
                ids.iter().flat_map(|&id| (0..4096).map(move |column| factor * (id + column) as f32)),
            )
        };
        let ids = Vec::from_iter(0..ROWS);
        ids.chunks(2000).for_each(|ids| table.update(ids, &rows(ids, -1.0)));
        let stats = table.shard.status().caches["gpu"];
        assert!(stats.rows == ROWS as u64 && stats.rows * 4096 * 4 > 4 << 30, "{stats:?}");
        let some = Vec::from_iter((0..ROWS).step_by(97));
        table.update(&some, &rows(&some, -1.0));
        assert!(table.get(&some) == rows(&some, 2.0));
        table.shard.close().unwrap();
        drop(table);
        assert!(fixture.open().get(&some) == rows(&some, 2.0));
    }
}
