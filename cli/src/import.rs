//! `embank import`.

use std::borrow::Cow;
use std::path::PathBuf;

use embank_api::checkpoint::CheckpointRequest;
use embank_api::request::{self, Write};
use embank_api::spec::Durability;
use embank_api::{Code, Context, Result};
use embank_client::{Options, Table};
use indicatif::{HumanCount, ProgressBar};
use tokio::task::{JoinSet, block_in_place, spawn_blocking};

use crate::Connection;
use crate::files::check::Files;
use crate::files::{Input, Selection, state_width};
use crate::output::{print, print_json, progress, warn};

/// A shard sorts each batch into one file for RocksDB, so large ones leave less to compact.
const BATCH_BYTES: usize = 64 << 20;
const BATCHES_IN_FLIGHT: usize = 3;
/// Each opens every file.
const MOST_CHECKERS: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  embank import movies movies.parquet --ids movie_id --values embedding
  embank import words model.safetensors --tensor embeddings.word_embeddings.weight
  embank import words matrix.npy")]
pub struct Import {
    /// Its other rows stay as they are.
    table: String,
    /// In safetensors, Parquet or .npy. All are checked before anything is written.
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Send rows straight to their shards, whose own addresses must be in reach.
    #[arg(long)]
    direct: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Import {
    pub async fn run(self) -> Result<()> {
        let options = Options { direct: self.direct, ..self.connection.patient_options()? };
        let table = Table::connect(&self.connection.url, &self.table, &options).await?;
        let files = Files { paths: self.files, selection: self.selection, layout: table.spec().layout() };
        let rows = check(&files).await?;

        let bar = progress("importing", rows);
        send(&table, &files, &bar).await.map_err(|error| {
            error
                .code
                .error(format!("{error}\nSome rows may be imported. It is safe to run the import again."))
        })?;
        let mut checkpoint = None;
        // Without a journal, a crash would lose the rows.
        if table.spec().durability == Durability::Checkpoint {
            checkpoint =
                Some(table.checkpoint(&CheckpointRequest::default(), true).await?.unless_failed()?.id);
        }
        bar.finish_and_clear();

        if self.connection.json {
            return print_json(
                &serde_json::json!({ "table": self.table, "rows": rows, "checkpoint": checkpoint }),
            );
        }
        let saved = checkpoint.map(|id| format!(", and took checkpoint {id}")).unwrap_or_default();
        print(format_args!("imported {} rows into {}{saved}", HumanCount(rows), self.table))
    }
}

/// Gives the number of rows.
async fn check(files: &Files) -> Result<u64> {
    let (mut rows, mut leaves_state) = (0_u64, false);
    for input in files.inputs() {
        let input = input?;
        rows = rows.saturating_add(input.rows());
        leaves_state |= input.leaves_state;
    }
    let bar = progress("checking", rows);
    let shares = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_CHECKERS));
    let numbers = |share| {
        let (files, bar) = (files.clone(), bar.clone());
        spawn_blocking(move || files.check_numbers(share, shares, |rows| bar.inc(rows)))
    };
    let for_ids = files.clone();
    for outcome in
        Vec::from_iter((0..shares).map(numbers).chain([spawn_blocking(move || for_ids.check_ids())]))
    {
        outcome.await.or_code(Code::InvalidRequest, "a file is damaged")??;
    }
    if leaves_state {
        warn("the optimiser's state in the file is left out; --state imports it");
    }
    Ok(rows)
}

#[derive(Default)]
struct Batch {
    ids: Vec<i64>,
    values: Vec<f32>,
    state: Vec<f32>,
}

impl Batch {
    /// Reads on from `current` and the inputs after it, up to `rows` rows.
    fn fill(
        &mut self,
        rows: usize,
        current: &mut Option<Input>,
        rest: &mut impl Iterator<Item = Result<Input>>,
    ) -> Result<()> {
        self.ids.clear();
        self.values.clear();
        self.state.clear();
        while let Some(input) = current {
            let room = rows - self.ids.len();
            input.ids.read(room, &mut self.ids)?;
            input.values.read(room, &mut self.values)?;
            input.state.as_mut().map(|state| state.read(room, &mut self.state)).transpose()?;
            if self.ids.len() == rows {
                break;
            }
            *current = rest.next().transpose()?;
        }
        Ok(())
    }

    async fn send(self, table: Table) -> Result<Self> {
        let (ids, values, state) = (Cow::from(&self.ids), Cow::from(&self.values), Cow::from(&self.state));
        table.write(&Write::Import(request::Import { ids, values, state })).await?;
        Ok(self)
    }
}

async fn send(table: &Table, files: &Files, bar: &ProgressBar) -> Result<()> {
    // A shard gives every row its state, sent or not.
    let rows = BATCH_BYTES / (8 + 4 * (files.layout.dimension as usize + state_width(&files.layout)));
    let mut inputs = files.inputs();
    let (mut current, mut in_flight) = (inputs.next().transpose()?, JoinSet::<Result<Batch>>::new());
    loop {
        let mut batch = Batch::default();
        if in_flight.len() == BATCHES_IN_FLIGHT || current.is_none() {
            let Some(outcome) = in_flight.join_next().await else { return Ok(()) };
            batch = outcome.or_code(Code::Internal, "sending rows")??;
            bar.inc(batch.ids.len() as u64);
        }
        block_in_place(|| batch.fill(rows, &mut current, &mut inputs))?;
        if !batch.ids.is_empty() {
            in_flight.spawn(batch.send(table.clone()));
        }
    }
}
