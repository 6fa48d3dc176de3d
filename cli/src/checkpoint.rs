//! `embank checkpoint`.

use std::time::Duration;

use clap::Subcommand;
use embank_api::Result;
use embank_api::checkpoint::{Checkpoint, CheckpointList, CheckpointRequest, LATEST, Verified};
use embank_api::status::Work;
use embank_client::Node;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Connection;
use crate::output::{columns, mebibytes, or_dash, print, print_json};

const REDRAW_PAUSE: Duration = Duration::from_millis(500);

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
    /// Have the shards read back every copy of a checkpoint, on their disks and in the bucket.
    Verify {
        table: String,
        /// Its id, its name or step=N.
        #[arg(default_value = LATEST)]
        checkpoint: String,
        #[command(flatten)]
        connection: Connection,
    },
    /// Take a table back to a checkpoint. Later writes are lost, and its clients must reconnect.
    Restore {
        table: String,
        /// Its id, its name, step=N or latest.
        checkpoint: String,
        #[command(flatten)]
        connection: Connection,
    },
    /// Delete a checkpoint from the shards and the bucket.
    Delete {
        table: String,
        /// Its id, its name or step=N.
        checkpoint: String,
        #[command(flatten)]
        connection: Connection,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create { table, name, step, no_wait, connection } => {
                let (node, connected) = (connection.node()?, connection.table(&table).await?);
                let request = CheckpointRequest { step, name };
                let work = connected.checkpoint(&request, !no_wait);
                let checkpoint = with_bar("uploading", bytes_of(&node, &table, Work::Upload), work).await?;
                let checkpoint = checkpoint.unless_failed()?;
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
            Self::Verify { table, checkpoint, connection } => {
                let node = connection.node()?;
                let work = node.verify_checkpoint(&table, &checkpoint);
                let verified = with_bar("verifying", bytes_of(&node, &table, Work::Verify), work).await?;
                if connection.json { print_json(&verified) } else { print(describe_verified(&verified)) }
            }
            Self::Restore { table, checkpoint, connection } => {
                let node = connection.node()?;
                let work = node.restore_checkpoint(&table, &checkpoint);
                let restored = with_bar("restoring", bytes_of(&node, &table, Work::Restore), work).await?;
                if connection.json {
                    print_json(&restored)
                } else {
                    print(format_args!("{table} is back at checkpoint {}", restored.checkpoint.id))
                }
            }
            Self::Delete { table, checkpoint, connection } => {
                connection.node()?.delete_checkpoint(&table, &checkpoint).await
            }
        }
    }
}

/// How far the shards that are at `work` have come.
fn bytes_of(node: &Node, table: &str, work: Work) -> impl AsyncFn() -> (u64, u64) {
    async move || {
        let transfers = node.status(table).await.map(|status| status.transfers).unwrap_or_default();
        let ours = transfers.iter().filter(|transfer| transfer.work == work);
        ours.fold((0, 0), |(done, total), transfer| {
            (done + transfer.done_bytes, total + transfer.total_bytes)
        })
    }
}

/// Shows the bytes done and in all on standard error, if that is a terminal.
pub async fn with_bar<T>(
    doing: &'static str,
    bytes: impl AsyncFn() -> (u64, u64),
    work: impl Future<Output = T>,
) -> T {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = ProgressBar::new(0).with_style(style.expect("the template is valid"));
    let bar = bar.with_message(doing).with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        return work.await;
    }
    let draw = async {
        loop {
            tokio::time::sleep(REDRAW_PAUSE).await;
            let (done, total) = bytes().await;
            // A shard that has finished is no longer counted.
            let length = total.max(bar.length().unwrap_or_default());
            bar.set_length(length);
            bar.set_position(length - total.saturating_sub(done));
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = draw => never,
    }
}

pub fn describe_verified(Verified { checkpoint, local_bytes, bucket_bytes }: &Verified) -> String {
    let (id, local, bucket) = (&checkpoint.id, mebibytes(*local_bytes), mebibytes(*bucket_bytes));
    format!("checkpoint {id} is sound: read {local} MiB from disk and {bucket} MiB from the bucket")
}

pub fn describe(checkpoints: &[Checkpoint]) -> String {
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
