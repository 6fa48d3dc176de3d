//! `embank plan`, and the check of a node's plan against its cgroup.

use std::path::{Path, PathBuf};

use clap::Args;
use embank_api::manifest::TableDefinition;
use embank_api::plan::{self, PROCESS_BYTES, REQUEST_BYTES};
use embank_api::spec::Durability;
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
    fn of(table: &TableDefinition, rows: u64) -> Result<Self> {
        let (spec, plan) = (&table.spec, plan::Plan::of(&table.spec)?);
        let (gpu, rows) = (embank_engine::gpu_needs(spec)?, rows.div_ceil(spec.shards.into()));
        let stored = plan.stored_bytes(rows);
        let part = |resource, name, bytes, rows| Part { resource, name, bytes, rows };

        let mut parts = Vec::from_iter(gpu.map(|(bytes, rows)| part("gpu", "GPU cache", bytes, Some(rows))));
        for (number, (name, bytes)) in
            plan.ram_parts().into_iter().chain([("process", PROCESS_BYTES)]).enumerate()
        {
            parts.push(part("ram", name, bytes, (number == 0).then_some(plan.memory_rows)));
        }
        parts.extend(plan.ssd.map(|ssd| part("ssd", "SSD cache", ssd.file_bytes(), Some(ssd.capacity))));
        let has_hot_file = plan.ssd.is_none() && (gpu.is_some() || rows > plan.memory_rows);
        let on_disk = [
            ("rows", stored),
            // Level 0 at its fullest, and the files that a compaction has replaced since the last cut.
            ("superseded rows", stored + 48 * plan.run_bytes.min(stored)),
            ("local checkpoints, at most", stored * u64::from(spec.checkpoints.keep_local)),
            ("journal", if spec.durability == Durability::Journal { 2 * plan.journal_bytes } else { 0 }),
            ("hot rows while stopped", if has_hot_file { plan.cached_bytes().min(2 * stored) } else { 0 }),
        ];
        parts.extend(
            on_disk.into_iter().filter(|row| row.1 > 0).map(|(name, bytes)| part("disk", name, bytes, None)),
        );

        let mut advice = Vec::new();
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

impl Plan {
    pub async fn run(self) -> Result<()> {
        let mut tables = Vec::new();
        for path in &self.manifests {
            for table in read_manifest(path)? {
                tables.push(Needs::of(&table, self.rows)?);
            }
        }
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
    use super::*;

    #[test]
    fn the_lowest_limit_counts_in_both_versions() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        };
        let limit = |membership: &str| {
            write("membership", membership);
            memory_limit(&root.path().join("membership"), root.path())
        };
        write("pod/node/memory.max", "max\n");
        assert_eq!(limit("0::/pod/node\n"), None);
        write("pod/memory.max", "1000\n");
        assert_eq!(limit("0::/pod/node\n"), Some(1000));
        write("memory/memory.limit_in_bytes", "500\n");
        assert_eq!(limit("5:cpu:/pod\n4:memory:/unseen/by/a/container\n0::/\n"), Some(500));
    }
}
