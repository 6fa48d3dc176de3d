//! `embank scale`.

use std::time::Duration;

use embank_api::reshard::Resharding;
use embank_api::{Code, Result, ensure};
use embank_client::Node;
use indicatif::{ProgressBar, ProgressFinish};

use crate::Connection;
use crate::output::{mebibytes, print, print_json};

const POLL_PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = "On Kubernetes, use kubectl scale: the operator holds a table to its spec.shards.")]
pub struct Scale {
    /// It needs a bucket, and a node for each shard unless one runs them all.
    table: String,
    /// The number in force ends a move that is under way.
    shards: u32,
    #[command(flatten)]
    connection: Connection,
}

impl Scale {
    pub async fn run(self) -> Result<()> {
        let (table, wanted) = (&self.table, self.shards);
        let node = Node::new(&self.connection.url, &self.connection.patient_options()?)?;
        let mut count = self.connection.node()?.set_shard_count(table, wanted).await?;
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        while let Some(resharding) = &count.resharding {
            if resharding.to == wanted && resharding.error.is_some() {
                let advice = format!("It is tried again until you ask for {} shards.", count.shards);
                return Err(Code::Unavailable.error(format!("{}\n{advice}", describe(resharding))));
            }
            spinner.set_message(describe(resharding));
            tokio::time::sleep(POLL_PAUSE).await;
            count = node.shard_count(table).await?;
        }
        spinner.finish_and_clear();
        ensure!(count.shards == wanted, Conflict, "someone has asked for {} shards since", count.shards);
        match self.connection.json {
            true => print_json(&count),
            false => print(format_args!("{table} has {wanted} shards")),
        }
    }
}

pub fn describe(Resharding { to, phase, done_bytes, total_bytes, error }: &Resharding) -> String {
    let phase = format!("{phase:?}").to_lowercase();
    let failure =
        error.as_ref().map(|error| format!("; the last attempt failed: {error}")).unwrap_or_default();
    format!(
        "moving to {to} shards: {phase}, {} of {} MiB{failure}",
        mebibytes(*done_bytes),
        mebibytes(*total_bytes)
    )
}
