//! Moves of the GPU tier to and from the SSD file, by cuFile and by pinned copies.

use std::os::unix::fs::FileExt;

use serde_json::json;

use crate::harness::Fixture;
use crate::harness::tiers::{cold, misses_of, warm};

fn fixture(direct_storage: &str) -> Fixture {
    let gpu = json!({"rows": 3000, "directStorage": direct_storage});
    Fixture::full_size(
        json!({"dimension": 3, "caches": {"gpu": gpu, "memory": {"rows": 1}, "ssd": {"rows": 10}}}),
    )
}

/// On a card this needs cuFile to work, if only in its compatibility mode.
#[test]
fn cufile_and_pinned_copies_move_the_same_checked_bytes() {
    for (writing, reading) in [("required", "required"), ("required", "off"), ("off", "auto")] {
        let (mut shard, ids) = (fixture(writing), Vec::from_iter(-2500..2500));
        let (table, hot) = (cold(&shard, &ids), &ids[1000..3500]);
        warm(&table, "gpu", hot);
        table.close();
        // The file ends in the hot rows, of 28 bytes each.
        let file = std::fs::OpenOptions::new().write(true).open(shard.config.cache_file()).unwrap();
        let start = file.metadata().unwrap().len() - (3001 * 28_u64).next_multiple_of(4096);
        [0, 28 + 8, 2 * 28 + 16].into_iter().for_each(|at| file.write_all_at(b"harm", start + at).unwrap());

        shard.config.table.spec = fixture(reading).config.table.spec;
        let table = shard.open();
        assert_eq!(misses_of(&table, "gpu", hot), 3);
        let way = &table.shard.status().paths["directStorage"];
        assert!(way.starts_with(if reading == "off" { "pinned copies" } else { "cuFile" }), "{way}");
    }
}
