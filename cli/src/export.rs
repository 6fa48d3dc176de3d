//! `embank export`. It always reads a checkpoint, so the file is the table as of one moment.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use embank_api::checkpoint::{self, Checkpoint, CheckpointId, CheckpointRequest, RowsQuery};
use embank_api::request::Import;
use embank_api::spec::RowLayout;
use embank_api::{Code, Context, Result};
use embank_client::Table;
use embank_node::CheckpointReader;
use indicatif::HumanCount;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::block_in_place;

use crate::Connection;
use crate::files::{Contents, Output, state_width};
use crate::inspect::Location;
use crate::output::{print, print_json, progress};

const CHUNK_BYTES: usize = 32 << 20;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  embank export movies movies.parquet
  embank export movies movies.safetensors --checkpoint step=1000 --state
  embank export ./data/words words.npy")]
pub struct Export {
    /// A served table or, if it has a slash, the path or URL of checkpoints to read with no server.
    #[arg(value_name = "TABLE")]
    source: String,
    /// Ends in .safetensors, .parquet or .npy. A .npy has the row of id n as its row n.
    file: PathBuf,
    /// An id, a name, step=N or latest. Defaults to a served table as it is now, and otherwise to latest.
    #[arg(long)]
    checkpoint: Option<String>,
    #[command(flatten)]
    contents: Contents,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten, next_help_heading = "With no server")]
    location: Location,
}

enum Source {
    Served(Box<Table>, CheckpointId),
    Stored(Box<CheckpointReader>),
}

impl Source {
    async fn rows(self: Arc<Self>, query: RowsQuery) -> Result<Import<'static>> {
        match &*self {
            Self::Served(table, id) => table.node().checkpoint_rows(table.name(), id, &query).await,
            Self::Stored(reader) => block_in_place(|| reader.rows(&query)),
        }
    }
}

/// Ctrl-C and SIGTERM become errors, so that the draft and the checkpoint are removed.
struct Signals([Signal; 2]);

impl Signals {
    fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).or_code(Code::Unavailable, "listening for signals");
        Ok(Self([listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?]))
    }

    async fn race<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            outcome = work => return outcome,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Err(Code::Unavailable.error("interrupted"))
    }
}

impl Export {
    pub async fn run(self) -> Result<()> {
        let mut signals = Signals::listen()?;
        let output = Output::create(&self.file, self.contents.clone())?;
        let rows = match self.source.contains('/') {
            true => signals.race(self.copy_stored(output)).await?,
            false => self.copy_served(output, &mut signals).await?,
        };
        if self.connection.json {
            return print_json(&serde_json::json!({ "file": self.file.to_string_lossy(), "rows": rows }));
        }
        print(format_args!("exported {} rows to {}", HumanCount(rows), self.file.display()))
    }

    async fn copy_stored(&self, output: Output) -> Result<u64> {
        let reader = self.location.open(&self.source, self.checkpoint.as_deref()).await?;
        let (checkpoint, layout) = (reader.checkpoint().clone(), reader.layout());
        self.copy(Source::Stored(reader.into()), &checkpoint, layout, output).await
    }

    async fn copy_served(&self, output: Output, signals: &mut Signals) -> Result<u64> {
        let options = self.connection.patient_options()?;
        let table = signals.race(Table::connect(&self.connection.url, &self.source, &options)).await?;
        let copy = async |checkpoint: Checkpoint| {
            let source = Source::Served(table.clone().into(), checkpoint.id.clone());
            self.copy(source, &checkpoint.unless_failed()?, table.spec().layout(), output).await
        };
        if let Some(wanted) = &self.checkpoint {
            return signals
                .race(async { copy(checkpoint::select(&table.checkpoints().await?, wanted)?.clone()).await })
                .await;
        }
        // Retention leaves a named checkpoint alone, and removes no other to make room for it.
        let name = format!("export-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        let request = CheckpointRequest { step: None, name: Some(name.clone()) };
        let outcome = signals.race(async { copy(table.checkpoint(&request, true).await?).await }).await;
        let deleted =
            signals.race(async { self.connection.node()?.delete_checkpoint(table.name(), &name).await });
        if let Err(error) = deleted.await
            && ![Code::NotFound, Code::Forbidden].contains(&error.code)
        {
            eprintln!("embank: checkpoint {name} may be left, for you to delete: {error}");
        }
        outcome
    }

    async fn copy(
        &self,
        source: Source,
        checkpoint: &Checkpoint,
        layout: RowLayout,
        output: Output,
    ) -> Result<u64> {
        let unfinished =
            || Code::Conflict.error(format!("checkpoint {} is {}", checkpoint.id, checkpoint.state));
        let (rows, state) = (checkpoint.rows.ok_or_else(unfinished)?, self.contents.state);
        let (mut writing, bar) = (output.begin(&layout, rows)?, progress("exporting", rows));
        let width = layout.dimension as usize + if state { state_width(&layout) } else { 0 };
        let (source, limit) = (Arc::new(source), CHUNK_BYTES / (8 + 4 * width));
        let fetch = |after| tokio::spawn(source.clone().rows(RowsQuery { after, limit, state }));
        let mut next = fetch(None);
        loop {
            let chunk = next.await.or_code(Code::Internal, "reading rows")??;
            let Some(&last) = chunk.ids.last() else { break };
            next = fetch(Some(last));
            block_in_place(|| writing.write(&chunk))?;
            bar.inc(chunk.ids.len() as u64);
            // The next chunk may always be ready, and a signal must still be heard.
            tokio::task::yield_now().await;
        }
        block_in_place(|| writing.finish())?;
        Ok(rows)
    }
}
