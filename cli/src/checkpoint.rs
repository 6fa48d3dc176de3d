//! `embank checkpoint`.

use clap::Subcommand;
use embank_api::Result;
use embank_api::checkpoint::{Checkpoint, CheckpointList, CheckpointRequest};

use crate::Connection;
use crate::output::{columns, mebibytes, or_dash, print, print_json};

#[derive(Subcommand)]
pub enum Command {
    /// Take a checkpoint, and wait until it is complete.
    Create {
        table: String,
        /// A named checkpoint stays until it is deleted.
        #[arg(long)]
        name: Option<String>,
        /// The trainer's step, kept with the checkpoint.
        #[arg(long)]
        step: Option<u64>,
        /// Return as soon as its contents are fixed.
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// List a table's checkpoints, oldest first.
    List {
        table: String,
        #[command(flatten)]
        connection: Connection,
    },
    /// Delete a checkpoint from the shards and the bucket.
    Delete {
        table: String,
        /// Its id or name.
        checkpoint: String,
        #[command(flatten)]
        connection: Connection,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create { table, name, step, no_wait, connection } => {
                let table = connection.table(&table).await?;
                let checkpoint =
                    table.checkpoint(&CheckpointRequest { step, name }, !no_wait).await?.unless_failed()?;
                if connection.json { print_json(&checkpoint) } else { print(describe(&[checkpoint])) }
            }
            Self::List { table, connection } => {
                let checkpoints = connection.node()?.checkpoints(&table).await?;
                if connection.json {
                    print_json(&CheckpointList { checkpoints })
                } else {
                    print(describe(&checkpoints))
                }
            }
            Self::Delete { table, checkpoint, connection } => {
                connection.node()?.delete_checkpoint(&table, &checkpoint).await
            }
        }
    }
}

fn describe(checkpoints: &[Checkpoint]) -> String {
    let rows = checkpoints.iter().map(|checkpoint| {
        let places = [checkpoint.local.then_some("local"), checkpoint.url.as_ref().map(|_| "bucket")];
        let places = places.into_iter().flatten().collect::<Vec<_>>().join(", ");
        [
            checkpoint.id.to_string(),
            checkpoint.state.to_string(),
            or_dash(checkpoint.name.as_ref()),
            or_dash(checkpoint.step),
            or_dash(checkpoint.rows),
            or_dash(checkpoint.bytes.map(mebibytes)),
            checkpoint.error.clone().unwrap_or(places),
        ]
    });
    columns(["ID", "STATE", "NAME", "STEP", "ROWS", "MiB", "WHERE"], rows)
}
