//! `embank status` and `embank lookup`.

use std::collections::BTreeSet;

use clap::Args;
use embank_api::follow::{FollowStatus, Version};
use embank_api::request::{self, Missing, parse_choice};
use embank_api::status::{TableList, TableStatus};
use embank_api::{Result, wire};

use crate::output::{columns, mebibytes, or_dash, print, print_json, warn};
use crate::{Connection, scale};

#[derive(Args)]
pub struct Status {
    /// Defaults to every table of the node.
    table: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let node = self.connection.node()?;
        match (&self.table, self.connection.json) {
            (Some(table), true) => print_json(&node.status(table).await?),
            (Some(table), false) => print(describe(&node.status(table).await?)),
            (None, true) => print_json(&TableList { tables: node.tables().await? }),
            (None, false) => {
                print(node.tables().await?.iter().map(describe).collect::<Vec<_>>().join("\n\n"))
            }
        }
    }
}

fn describe(table: &TableStatus) -> String {
    let shards = table.shards.iter().map(|shard| {
        [
            shard.index.to_string(),
            shard.rows.to_string(),
            shard.device.clone(),
            or_dash(shard.address.as_ref()),
        ]
    });
    let caches = table.caches.iter().map(|(tier, cache)| {
        let asked = cache.hits + cache.misses;
        let hit_rate = (asked > 0).then(|| format!("{:.1}%", 100.0 * cache.hits as f64 / asked as f64));
        let rows = format!("{}/{}", cache.rows, cache.capacity_rows);
        [tier.clone(), or_dash(hit_rate), rows, mebibytes(cache.bytes), cache.evictions.to_string()]
    });
    let paths =
        table.shards.iter().flat_map(|shard| &shard.paths).map(|(part, way)| format!("\n{part}: {way}"));
    let trouble = table.checkpoint_error.iter().map(|error| format!("\ncheckpoints fail: {error}"));
    let moving = table.resharding.iter().map(|resharding| format!("\n{}", scale::describe(resharding)));
    let notes = String::from_iter(BTreeSet::from_iter(paths).into_iter().chain(trouble).chain(moving));
    let (checkpoint, places) = match &table.follow {
        Some(follow) => (format!("serving checkpoint {}", id_of(&follow.version)), replicas(follow)),
        None => (
            format!("last checkpoint {}", table.last_checkpoint.as_ref().map_or("none", |it| it.id.as_str())),
            columns(["SHARD", "ROWS", "DEVICE", "ADDRESS"], shards),
        ),
    };
    format!(
        "{}: {} rows of dimension {}, {checkpoint}\n\n{places}\n\n{}\n{notes}",
        table.name,
        table.rows,
        table.spec.dimension,
        columns(["CACHE", "HIT RATE", "ROWS", "MiB", "EVICTIONS"], caches),
    )
}

fn id_of(version: &Option<Version>) -> &str {
    version.as_ref().map_or("none", |version| version.id.as_str())
}

fn replicas(follow: &FollowStatus) -> String {
    let lines = follow.replicas.iter().map(|it| {
        let loading = or_dash(it.loading().map(|version| &version.id));
        let (address, error) = (or_dash(it.address.as_ref()), or_dash(it.error.as_ref()));
        [it.shard.to_string(), it.replica.to_string(), id_of(&it.serving).into(), loading, address, error]
    });
    columns(["SHARD", "REPLICA", "SERVING", "LOADING", "ADDRESS", "ERROR"], lines)
}

#[derive(Args)]
pub struct Lookup {
    table: String,
    /// Separated by spaces or commas.
    #[arg(required = true, allow_negative_numbers = true, value_delimiter = ',')]
    ids: Vec<i64>,
    /// What an id with no row gives: init, zeros or error.
    #[arg(long, default_value = "init", value_parser = |name: &str| parse_choice::<Missing>("missing", name))]
    missing: Missing,
    #[command(flatten)]
    connection: Connection,
}

impl Lookup {
    pub async fn run(self) -> Result<()> {
        let table = self.connection.table(&self.table).await?;
        let dimension = table.spec().dimension as usize;
        let lookup = request::Lookup { missing: self.missing, ..request::Lookup::of(&self.ids) };
        let mut values = vec![0.0; self.ids.len() * dimension];
        if let Some(version) = table.lookup_into(&lookup, &mut values).await? {
            warn(format_args!("from checkpoint {version}"));
        }
        if self.connection.json {
            return print(String::from_utf8_lossy(&wire::json::encode_values(&values, dimension)?));
        }
        self.ids
            .iter()
            .zip(values.chunks(dimension))
            .try_for_each(|(id, row)| print(format_args!("{id}\t{row:?}")))
    }
}
