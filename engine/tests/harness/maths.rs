//! Arithmetic that the model test can't judge, on whichever device `caches` names.

use embank_api::Code;
use embank_api::request::{Update, Write};
use serde_json::json;

use super::Fixture;
use super::cases::Caches;

pub fn halves_round_to_nearest_and_keep_small_steps(caches: Caches) {
    for (dtype, spacing, largest) in
        [("float16", 1.0 / 1024.0, 65504.0), ("bfloat16", 1.0 / 128.0, 3.389_531_4e38)]
    {
        let spec =
            json!({"dimension": 63, "dtype": dtype, "optimizer": {"learningRate": 1}, "caches": caches(8)});
        let fixture = Fixture::full_size(spec);
        let table = fixture.open();
        let mut row = [1.0; 63];
        row[..5].copy_from_slice(&[
            1.0 + 0.4 * spacing,
            1.0 + 0.6 * spacing,
            1.0 + 1.5 * spacing,
            f32::MAX,
            f32::MIN,
        ]);
        table.put(&[0], &row);
        assert_eq!(table.get(&[0])[..5], [1.0, 1.0 + spacing, 1.0 + 2.0 * spacing, largest, -largest]);

        // Each step is a fifth of the spacing, and would be lost in rounding to nearest.
        let ids = [1, 2, 3, 4];
        table.put(&ids, &[1.0; 4 * 63]);
        (0..100).for_each(|_| table.update(&ids, &[-spacing / 5.0; 4 * 63]));
        let mean_steps =
            table.get(&ids).iter().map(|weight| (weight - 1.0) / spacing).sum::<f32>() / (4.0 * 63.0);
        assert!((mean_steps - 20.0).abs() < 1.0, "{dtype}: {mean_steps}");

        let unseen = table.get(&[9]);
        table.update(&[9], &[0.0; 63]);
        assert_eq!(table.get(&[9]), unseen);
    }
}

pub fn adam_counts_steps_for_each_row_unless_told(caches: Caches) {
    let optimizer = json!({"type": "adam", "learningRate": 1});
    let spec = json!({"dimension": 1, "initializer": {"type": "constant"}, "optimizer": optimizer, "caches": caches(8)});
    let fixture = Fixture::new(spec);
    let table = fixture.open();
    let at_step = |step| {
        Write::Update(Update {
            ids: vec![3].into(),
            gradients: vec![2.0].into(),
            step: Some(step),
            ..Update::default()
        })
    };
    (0..3).for_each(|_| table.update(&[1], &[2.0]));
    table.update(&[2], &[2.0]);
    table.shard.write(&at_step(1000), None).unwrap();
    // With the bias corrected, a steady gradient moves a weight by the learning rate.
    let late = -0.1 * (1.0 - 0.999_f32.powi(1000)).sqrt() / 0.001_f32.sqrt();
    for (found, expected) in table.get(&[1, 2, 3]).into_iter().zip([-3.0, -1.0, late]) {
        assert!((found - expected).abs() < 1e-4, "{found}, not {expected}");
    }
    assert_eq!(table.shard.write(&at_step(0), None).unwrap_err().code, Code::InvalidRequest);
}
