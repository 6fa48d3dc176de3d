//! `embank export`. It always reads a checkpoint, so training may go on meanwhile.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use embank_api::checkpoint::{self, Checkpoint, CheckpointId, CheckpointRequest, RowsQuery};
use embank_api::request::Import;
use embank_api::spec::RowLayout;
use embank_api::{Code, Context, Result};
use embank_client::Table;
use embank_node::CheckpointReader;
use indicatif::HumanCount;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::Connection;
use crate::files::{Contents, Output, state_width};
use crate::inspect::Location;
use crate::output::{print, print_json, progress, warn};

const CHUNK_BYTES: usize = 32 << 20;
const POLL_PAUSE: Duration = Duration::from_millis(50);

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

/// Ctrl-C, SIGTERM and a hang-up become errors, so that the draft and the checkpoint are removed.
struct Signals([Signal; 3]);

impl Signals {
    fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).or_code(Code::Unavailable, "listening for signals");
        Ok(Self([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
            listen(SignalKind::hangup())?,
        ]))
    }

    async fn race<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            outcome = work => return outcome,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
        Err(Code::Unavailable.error("interrupted"))
    }
}

/// Returns once the shards hold the checkpoint, without waiting for a bucket.
async fn take(table: &Table, name: &str) -> Result<Checkpoint> {
    let request = CheckpointRequest { step: None, name: Some(name.into()) };
    let mut checkpoint = table.checkpoint(&request, false).await?;
    while !checkpoint.has_copy() {
        checkpoint.unless_failed()?;
        sleep(POLL_PAUSE).await;
        checkpoint = checkpoint::select(&table.checkpoints().await?, name)?.clone();
    }
    Ok(checkpoint)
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
        if let Some(source) = table.spec().follow {
            let (name, url) = (source.table, source.object_store.url);
            return Err(
                Code::ReadOnly.error(format!("{} follows {name}; export that, or from {url}", self.source))
            );
        }
        let copy = async |checkpoint: Checkpoint| {
            let source = Source::Served(table.clone().into(), checkpoint.id.clone());
            self.copy(source, &checkpoint, table.spec().layout(), output).await
        };
        if let Some(wanted) = &self.checkpoint {
            return signals
                .race(async { copy(checkpoint::select(&table.checkpoints().await?, wanted)?.clone()).await })
                .await;
        }
        // Retention leaves a named checkpoint alone, and removes no other to make room for it.
        let name = format!("export-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        let outcome = signals.race(async { copy(take(&table, &name).await?).await }).await;
        if let Err(error) = signals.race(self.delete(&name)).await
            && ![Code::NotFound, Code::Forbidden].contains(&error.code)
        {
            warn(format_args!("checkpoint {name} may be left, for you to delete: {error}"));
        }
        outcome
    }

    /// A checkpoint can't be deleted while it is written or uploaded.
    async fn delete(&self, name: &str) -> Result<()> {
        let (node, mut has_told) = (self.connection.node()?, false);
        loop {
            match node.delete_checkpoint(&self.source, name).await {
                Err(error) if error.code == Code::Conflict => sleep(POLL_PAUSE).await,
                outcome => return outcome,
            }
            if !std::mem::replace(&mut has_told, true) {
                warn(format_args!("waiting to delete checkpoint {name} once it has ended; Ctrl-C leaves it"));
            }
        }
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
