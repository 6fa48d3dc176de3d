//! A table in this process or on a cluster, behind blocking calls that release the GIL.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{Checkpoint, CheckpointRequest};
use embank_api::request::{Lookup, Write};
use embank_api::spec::Durability;
use embank_api::status::TableStatus;
use embank_api::{Code, Context, Result, ensure};
use embank_client::Options;
use embank_engine::Shard;
use embank_node::{Placement, TableConfig, Workers, read_manifest};
use parking_lot::Mutex;
use pyo3::Python;
use tokio::runtime::{Builder, Runtime};

use crate::Outcome;

const SIGNAL_CHECK_PAUSE: Duration = Duration::from_millis(100);

enum Table {
    Local(embank_node::Table),
    Remote(embank_client::Table),
}

struct Open {
    table: Table,
    runtime: Runtime,
}

pub struct Backend {
    /// A call holds a reference and no lock, since a signal handler may close the table in its midst.
    open: Mutex<Option<Arc<Open>>>,
    /// A forked child has the table's files and sockets but none of its threads.
    process: u32,
}

/// Both kinds of table have these methods, but no trait.
macro_rules! either {
    ($backend:expr, $py:expr, |$table:ident| $call:expr) => {
        $backend.call($py, async |table| match table {
            Table::Local($table) => $call.await,
            Table::Remote($table) => $call.await,
        })
    };
}

/// Runs `work` until it ends, Ctrl-C is pressed or `go_on` fails.
fn wait<T>(
    runtime: &Runtime,
    work: impl Future<Output = Result<T>>,
    go_on: impl Fn() -> Result<()>,
) -> Outcome<T> {
    let mut work = std::pin::pin!(work);
    loop {
        if let Ok(outcome) =
            runtime.block_on(async { tokio::time::timeout(SIGNAL_CHECK_PAUSE, &mut work).await })
        {
            return Ok(outcome?);
        }
        // Outside the runtime, since a handler may call the table.
        Python::attach(|py| py.check_signals())?;
        go_on()?;
    }
}

fn choose_table(manifest: &Path, name: Option<&str>) -> Result<embank_api::manifest::TableDefinition> {
    let mut tables = read_manifest(manifest)?;
    let names = tables.iter().map(|table| table.identity.name.as_str()).collect::<Vec<_>>().join(", ");
    tables.retain(|table| name.is_none_or(|name| table.identity.name == name));
    ensure!(
        tables.len() == 1,
        InvalidConfig,
        "{} has the tables {names}; choose one with name=",
        manifest.display()
    );
    Ok(tables.remove(0))
}

impl Backend {
    fn new(table: Table, runtime: Runtime, dimension: u32) -> (Self, usize) {
        (
            Self { open: Mutex::new(Some(Arc::new(Open { table, runtime }))), process: std::process::id() },
            dimension as usize,
        )
    }

    pub fn open(
        py: Python,
        manifest: &Path,
        name: Option<&str>,
        data_dir: PathBuf,
        threads: Option<NonZero<usize>>,
    ) -> Outcome<(Self, usize)> {
        py.detach(|| {
            let table = choose_table(manifest, name)?;
            let dimension = table.spec.dimension;
            // The program may change its working folder later.
            let data_dir = std::path::absolute(data_dir).or_code(Code::InvalidConfig, "data_dir")?;
            let config = TableConfig {
                table,
                data_dir,
                created_marker: None,
                placement: Placement::All,
                workers: Arc::new(Workers::new(threads)?),
            };
            // Its one thread takes checkpoints. Lookups and writes run on the caller's.
            let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
            let runtime = runtime.or_code(Code::Unavailable, "starting threads")?;
            Ok(Self::new(
                Table::Local(wait(&runtime, embank_node::Table::open(config), || Ok(()))?),
                runtime,
                dimension,
            ))
        })
    }

    pub fn connect(py: Python, url: &str, name: &str, options: &Options) -> Outcome<(Self, usize)> {
        py.detach(|| {
            // The caller's own thread does the IO, which spares every reply a hand-over.
            let runtime = Builder::new_current_thread()
                .enable_all()
                .build()
                .or_code(Code::Unavailable, "starting IO")?;
            let table = wait(&runtime, embank_client::Table::connect(url, name, options), || Ok(()))?;
            let dimension = table.spec().dimension;
            Ok(Self::new(Table::Remote(table), runtime, dimension))
        })
    }

    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    fn with_open<T: Send>(&self, py: Python, work: impl FnOnce(&Open) -> Outcome<T> + Send) -> Outcome<T> {
        if self.is_forked() {
            return Err(Code::InvalidRequest
                .error("this table belongs to the parent process; connect again in this one")
                .into());
        }
        py.detach(|| work(&*self.current()?))
    }

    fn current(&self) -> Result<Arc<Open>> {
        self.open.lock().clone().ok_or_else(|| Code::InvalidRequest.error("the table is closed"))
    }

    fn call<T: Send>(&self, py: Python, call: impl AsyncFnOnce(&Table) -> Result<T> + Send) -> Outcome<T> {
        self.with_open(py, |open| wait(&open.runtime, call(&open.table), || self.current().map(drop)))
    }

    /// `work` gets the table's shard, if it has only one and that is in this process.
    pub fn with_sole_shard<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(Option<&Shard>) -> Result<T> + Send,
    ) -> Outcome<T> {
        self.with_open(py, |open| {
            Ok(work(if let Table::Local(table) = &open.table { table.sole_shard() } else { None })?)
        })
    }

    pub fn lookup(&self, py: Python, lookup: &Lookup, out: &mut [f32]) -> Outcome<()> {
        either!(self, py, |table| table.lookup_into(lookup, out))
    }

    pub fn write(&self, py: Python, write: &Write) -> Outcome<()> {
        self.call(py, async |table| match table {
            // Another thread may change an array meanwhile, and the journal must match its checksums.
            Table::Local(table) if table.spec().durability == Durability::Journal => {
                table.write(&write.to_static()).await
            }
            Table::Local(table) => table.write(write).await,
            Table::Remote(table) => table.write(write).await,
        })
    }

    pub fn prefetch(&self, py: Python, ids: &[i64]) -> Outcome<()> {
        either!(self, py, |table| table.prefetch(ids))
    }

    pub fn status(&self, py: Python) -> Outcome<TableStatus> {
        either!(self, py, |table| table.status())
    }

    pub fn checkpoint(&self, py: Python, request: &CheckpointRequest, wait: bool) -> Outcome<Checkpoint> {
        either!(self, py, |table| table.checkpoint(request, wait))
    }

    pub fn checkpoints(&self, py: Python) -> Outcome<Vec<Checkpoint>> {
        either!(self, py, |table| table.checkpoints())
    }

    pub fn delete_checkpoint(&self, py: Python, checkpoint: &str) -> Outcome<()> {
        either!(self, py, |table| table.delete_checkpoint(checkpoint))
    }

    pub fn close(&self, py: Python) -> Outcome<()> {
        if self.is_forked() {
            return Ok(());
        }
        let open = self.open.lock().take();
        py.detach(move || match open.as_deref() {
            // Ctrl-C doesn't stop this: without a journal, that would lose writes.
            Some(Open { table: Table::Local(table), runtime }) => Ok(runtime.block_on(table.close())?),
            _ => Ok(()),
        })
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        if self.is_forked() {
            // Dropping would wait for threads that aren't here, and release the parent's lock.
            std::mem::forget(self.open.get_mut().take());
        }
    }
}
