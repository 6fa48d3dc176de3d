//! `embank plan`, and the check of a node's plan against its cgroup.

use std::path::{Path, PathBuf};

use clap::Args;
use embank_api::key::shard_range;
use embank_api::manifest::TableDefinition;
use embank_api::plan::{self, PROCESS_BYTES, REQUEST_BYTES};
use embank_api::spec::{Dtype, Durability, TableSpec};
use embank_api::{Result, ensure};
use embank_node::{Placement, TableConfig, read_manifest};
use serde::Serialize;

use crate::output::{columns, mebibytes, print, print_json};

#[derive(Args)]
pub struct Plan {
    /// Files with EmbeddingTable documents.
    #[arg(short = 'f', long = "file", value_name = "MANIFEST", required = true, num_args = 1..)]
    manifests: Vec<PathBuf>,
    /// How many rows the whole table will have.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=1_000_000_000_000))]
    rows: u64,
    /// Print JSON instead of text.
    #[arg(long)]
    json: bool,
}

/// What one shard needs.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Needs {
    table: String,
    shards: u32,
    rows_per_shard: u64,
    gpu_bytes: u64,
    ram_bytes: u64,
    ssd_bytes: u64,
    disk_bytes: u64,
    parts: Vec<Part>,
    advice: Vec<String>,
}

#[derive(Serialize)]
struct Part {
    resource: &'static str,
    name: &'static str,
    bytes: u64,
    /// How many a cache holds.
    rows: Option<u64>,
}

impl Needs {
    /// `source` is the table that this one follows, if its manifest is at hand.
    fn of(table: &TableDefinition, source: Option<&TableSpec>, all_rows: u64) -> Result<Self> {
        let (spec, plan) = (&table.spec, plan::Plan::of(&table.spec)?);
        let (gpu, rows) = (embank_engine::gpu_needs(spec)?, all_rows.div_ceil(spec.shards.into()));
        let stored = plan.stored_bytes(rows);
        let part = |resource, name, bytes, rows| Part { resource, name, bytes, rows };

        let mut parts = Vec::from_iter(gpu.map(|(bytes, rows)| part("gpu", "GPU cache", bytes, Some(rows))));
        let again =
            |resource, bytes| (plan.versions > 1).then(|| part(resource, plan::SWITCH_PART, bytes, None));
        parts.extend(gpu.and_then(|(bytes, _)| again("gpu", bytes)));
        for (number, (name, bytes)) in
            plan.ram_parts().into_iter().chain([("process", PROCESS_BYTES)]).enumerate()
        {
            parts.push(part("ram", name, bytes, (number == 0).then_some(plan.memory_rows)));
        }
        parts.extend(plan.ssd.map(|ssd| part("ssd", "SSD cache", ssd.file_bytes(), Some(ssd.capacity))));
        parts.extend(plan.ssd.and_then(|ssd| again("ssd", ssd.file_bytes())));
        let has_hot_file = plan.ssd.is_none() && (gpu.is_some() || rows > plan.memory_rows);
        let mut on_disk = vec![
            ("rows", stored),
            // Level 0 at its fullest, and the files that a compaction has replaced since the last cut.
            ("superseded rows", stored + 64 * plan.run_bytes.min(stored)),
            ("local checkpoints, at most", stored * u64::from(spec.checkpoints.keep_local)),
            ("journal", if spec.durability == Durability::Journal { 2 * plan.journal_bytes } else { 0 }),
            ("hot rows while stopped", if has_hot_file { plan.cached_bytes().min(2 * stored) } else { 0 }),
        ];
        let mut advice = Vec::new();
        if let Some(follow) = &spec.follow {
            let assumed = TableSpec { dtype: Dtype::Float32, follow: None, ..spec.clone() };
            let both = plan.versions * followed_bytes(spec, source.unwrap_or(&assumed), all_rows)?;
            on_disk = vec![("two versions of the source's files", both), ("superseded rows in them", both)];
            advice.extend(source.is_none().then(|| {
                format!(
                    "the disk also holds the source's optimiser state; add {}'s manifest to count it",
                    follow.table
                )
            }));
        }
        parts.extend(
            on_disk.into_iter().filter(|row| row.1 > 0).map(|(name, bytes)| part("disk", name, bytes, None)),
        );

        let caches = &spec.caches;
        let tiers = [
            caches.gpu.as_ref().zip(gpu).map(|(spec, (_, rows))| ("gpu", spec.policy, rows)),
            Some(("memory", caches.memory.policy, plan.memory_rows)),
            caches.ssd.as_ref().zip(plan.ssd).map(|(spec, ssd)| ("ssd", spec.policy, ssd.capacity)),
        ];
        for (tier, policy, capacity) in tiers.into_iter().flatten() {
            if policy == embank_api::spec::Policy::Full && capacity < rows {
                advice.push(format!(
                    "caches.{tier} has policy full, and holds only {capacity} of the {rows} rows"
                ));
            }
        }
        let index = plan::Plan::store_index_bytes(rows);
        if index > plan.store_cache_bytes && rows > plan.memory_rows {
            advice.push(format!(
                "with caches.store.size of {}Mi, a miss would cost RocksDB only one read",
                index.div_ceil(1 << 20)
            ));
        }
        let total =
            |resource| parts.iter().filter(|part| part.resource == resource).map(|part| part.bytes).sum();
        Ok(Self {
            table: table.identity.name.clone(),
            shards: spec.shards,
            rows_per_shard: rows,
            gpu_bytes: total("gpu"),
            ram_bytes: total("ram"),
            ssd_bytes: total("ssd"),
            disk_bytes: total("disk"),
            parts,
            advice,
        })
    }

    fn describe(&self) -> String {
        let mut lines = Vec::new();
        let totals = [
            ("gpu", "GPU memory", self.gpu_bytes),
            ("ram", "RAM", self.ram_bytes),
            ("ssd", "SSD", self.ssd_bytes),
            ("disk", "Disk", self.disk_bytes),
        ];
        for (resource, title, bytes) in totals {
            lines.push([title.into(), mebibytes(bytes), String::new()]);
            for part in self.parts.iter().filter(|part| part.resource == resource) {
                let rows = part.rows.map_or(String::new(), |rows| rows.to_string());
                lines.push([format!("- {}", part.name), mebibytes(part.bytes), rows]);
            }
        }
        let advice = String::from_iter(self.advice.iter().map(|advice| format!("\nNote: {advice}.")));
        format!(
            "{}: each of {} shards has {} rows, and needs\n\n{}\n\nVery large requests take up to {} MiB more RAM, and idempotency keys 60 MiB for each 1,000 writes a second.{advice}",
            self.table,
            self.shards,
            self.rows_per_shard,
            columns(["", "MiB", "ROWS"], lines.into_iter()),
            REQUEST_BYTES >> 20
        )
    }
}

/// A serving shard keeps the whole of each of the source's shards that it overlaps.
fn followed_bytes(spec: &TableSpec, source: &TableSpec, rows: u64) -> Result<u64> {
    let overlapped = |shard| {
        let keys = shard_range(shard, spec.shards);
        u64::from(keys.end().shard(source.shards) - keys.start().shard(source.shards) + 1)
    };
    let most = (0..spec.shards).map(overlapped).max().unwrap_or(1);
    Ok(most * plan::Plan::of(source)?.stored_bytes(rows.div_ceil(source.shards.into())))
}

impl Plan {
    pub async fn run(self) -> Result<()> {
        let all = self.manifests.iter().map(|path| read_manifest(path)).collect::<Result<Vec<_>>>()?.concat();
        let needs = |table: &TableDefinition| {
            let name = table.spec.follow.as_ref().map(|follow| &follow.table);
            let source = all.iter().find(|it| Some(&it.identity.name) == name && it.spec.follow.is_none());
            Needs::of(table, source.map(|source| &source.spec), self.rows)
        };
        let tables = all.iter().map(needs).collect::<Result<Vec<_>>>()?;
        match self.json {
            true => print_json(&serde_json::json!({ "tables": tables })),
            false => print(Vec::from_iter(tables.iter().map(Needs::describe)).join("\n\n")),
        }
    }
}

/// Refuses shards that would be killed for memory once their caches fill. Gives the bytes that the
/// limit leaves.
pub fn check_fits(tables: &[TableConfig]) -> Result<u64> {
    let mut needed = PROCESS_BYTES;
    for TableConfig { table, placement, .. } in tables {
        let shards = if matches!(placement, Placement::All) { table.spec.shards } else { 1 };
        needed += u64::from(shards) * plan::Plan::of(&table.spec)?.ram_bytes();
    }
    let limit = memory_limit(Path::new("/proc/self/cgroup"), Path::new("/sys/fs/cgroup")).unwrap_or(u64::MAX);
    ensure!(
        needed <= limit,
        InvalidConfig,
        "the tables need {} MiB of RAM ({needed} bytes), but the cgroup's limit is {} MiB ({limit} bytes); see embank plan",
        needed.div_ceil(1 << 20),
        limit >> 20
    );
    Ok(limit - needed)
}

/// The lowest limit of our cgroup and those above it, in either version. A container sees its own
/// at the root, whatever its path.
fn memory_limit(membership: &Path, root: &Path) -> Option<u64> {
    let text = std::fs::read_to_string(membership).ok()?;
    let files = text.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (root.into(), "memory.max"),
            _ => (root.join(controllers.split(',').find(|&name| name == "memory")?), "memory.limit_in_bytes"),
        };
        Some(Path::new(group).ancestors().map(move |group| root.join(group).join(file)))
    });
    files.flatten().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_lowest_limit_counts_in_both_versions(
            groups in prop::collection::vec(("[a-z:,]{1,4}", any::<Option<u64>>()), 1..5),
            controllers in "(memory|cpu,memory)?",
            unseen in "(/unseen)?",
        ) {
            let root = tempfile::tempdir()?;
            let (top, file) = if controllers.is_empty() { ("", "memory.max") } else { ("memory", "memory.limit_in_bytes") };
            let mut path = PathBuf::new();
            for (name, limit) in &groups {
                path.push(name);
                let folder = root.path().join(top).join(&path);
                std::fs::create_dir_all(&folder)?;
                std::fs::write(folder.join(file), limit.map_or("max\n".into(), |limit| format!("{limit}\n")))?;
            }
            let membership = root.path().join("membership");
            std::fs::write(&membership, format!("5:cpu:/other\n4:{controllers}:/{}{unseen}\n", path.display()))?;
            prop_assert_eq!(memory_limit(&membership, root.path()), groups.iter().filter_map(|group| group.1).min());
        }
    }
}
