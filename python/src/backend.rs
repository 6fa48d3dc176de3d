//! A table in this process or on a cluster, behind blocking calls that release the GIL.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{Checkpoint, CheckpointId, CheckpointRequest};
use embank_api::request::{Lookup, Write};
use embank_api::spec::{Durability, TableSpec};
use embank_api::status::TableStatus;
use embank_api::{Code, Context, Result, ensure};
use embank_client::replicas::read_only;
use embank_client::{Options, Session};
use embank_engine::Shard;
use embank_node::{Follower, Placement, TableConfig, Workers, read_manifest};
use parking_lot::Mutex;
use pyo3::Python;
use tokio::runtime::{Builder, Runtime};

use crate::Outcome;
use crate::waiting::{Job, wait};

enum Table {
    Local(Box<embank_node::Table>),
    Following(Box<Follower>),
    Remote(Box<embank_client::Table>, Options),
}

struct Open {
    table: Table,
    runtime: Runtime,
    /// A forked child has the table's files and sockets but none of its threads.
    process: u32,
}

pub struct Backend {
    /// A call holds a reference and no lock, since a signal handler may close the table in its midst.
    /// It is locked only with the GIL, so no fork finds it locked.
    open: Mutex<Option<Arc<Open>>>,
    pub name: String,
    /// The limit on a call that isn't about checkpoints.
    timeout: Option<Duration>,
}

/// Every kind of table has these methods, but no trait. One that follows refuses them unless told otherwise.
macro_rules! either {
    (|$table:ident| $call:expr) => {
        either!(|$table| $call, Err(read_only($table.name())))
    };
    (|$table:ident| $call:expr, $following:expr) => {
        async move |table: &Table| match table {
            Table::Local($table) => $call.await,
            Table::Following($table) => $following,
            Table::Remote($table, _) => $call.await,
        }
    };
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

impl Open {
    fn new(table: Table, runtime: Runtime) -> Arc<Self> {
        Arc::new(Self { table, runtime, process: std::process::id() })
    }

    fn remote(
        options: Options,
        timeout: Option<Duration>,
        connect: impl AsyncFnOnce(&Options) -> Result<embank_client::Table>,
    ) -> Outcome<Arc<Self>> {
        // The caller's own thread does the IO, which spares every reply a hand-over.
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.or_code(Code::Unavailable, "starting IO")?;
        let table = wait(&runtime, timeout, connect(&options), |_| Ok(()))?;
        Ok(Self::new(Table::Remote(table.into(), options), runtime))
    }

    fn resume(session: Session, options: Options) -> Outcome<Arc<Self>> {
        Self::remote(options, None, async |options| embank_client::Table::resume(session, options))
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Dropping a parent's table would wait for threads that aren't here, and release its lock.
    fn unless_inherited(self: Arc<Self>) -> Option<Arc<Self>> {
        if self.is_inherited() {
            std::mem::forget(self);
            return None;
        }
        Some(self)
    }
}

impl Backend {
    fn new(open: Arc<Open>, name: &str, timeout: Option<Duration>) -> Self {
        Self { open: Mutex::new(Some(open)), name: name.into(), timeout }
    }

    pub fn open(
        py: Python,
        manifest: &Path,
        name: Option<&str>,
        data_dir: PathBuf,
        threads: Option<NonZero<usize>>,
    ) -> Outcome<Self> {
        py.detach(|| {
            let table = choose_table(manifest, name)?;
            let name = table.identity.name.clone();
            // The program may change its working folder later.
            let data_dir = std::path::absolute(data_dir).or_code(Code::InvalidConfig, "data_dir")?;
            let config = TableConfig {
                table,
                data_dir,
                created_marker: None,
                placement: Placement::All,
                workers: Arc::new(Workers::new(threads)?),
            };
            // Its one thread takes or follows checkpoints. Lookups and writes run on the caller's.
            let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
            let runtime = runtime.or_code(Code::Unavailable, "starting threads")?;
            let table = if config.table.spec.follow.is_some() {
                Table::Following(wait(&runtime, None, Follower::open(config), |_| Ok(()))?.into())
            } else {
                Table::Local(wait(&runtime, None, embank_node::Table::open(config), |_| Ok(()))?.into())
            };
            Ok(Self::new(Open::new(table, runtime), &name, None))
        })
    }

    /// With a session, it goes on with that and sends nothing yet.
    pub fn connect(
        py: Python,
        (url, name): (&str, &str),
        session: Option<Session>,
        options: Options,
        timeout: Option<Duration>,
    ) -> Outcome<Self> {
        let connect = async |options: &Options| embank_client::Table::connect(url, name, options).await;
        let open = py.detach(|| match session {
            Some(session) => Open::resume(session, options),
            None => Open::remote(options, timeout, connect),
        })?;
        Ok(Self::new(open, name, timeout))
    }

    pub fn reconnect(&self, py: Python) -> Outcome<()> {
        if let Table::Remote(table, options) = &self.current(py)?.table {
            let reconnect = async |options: &Options| table.reconnect(options).await;
            self.replace(py, py.detach(|| Open::remote(options.clone(), self.timeout, reconnect))?);
        }
        Ok(())
    }

    /// A closed table stays closed.
    fn replace(&self, _: Python, new: Arc<Open>) {
        let old = self.open.lock().as_mut().map(|open| std::mem::replace(open, new));
        old.and_then(Open::unless_inherited);
    }

    fn current(&self, py: Python) -> Outcome<Arc<Open>> {
        let open = self.open.lock().clone();
        let open = open.ok_or_else(|| Code::InvalidRequest.error("the table is closed"))?;
        if !open.is_inherited() {
            return Ok(open);
        }
        let Table::Remote(table, options) = &open.table else {
            let message = "this table runs in the parent process; to share one, use embank serve and connect";
            return Err(Code::InvalidRequest.error(message).into());
        };
        let own = Open::resume(table.session(), options.clone())?;
        self.replace(py, own.clone());
        Ok(own)
    }

    fn job<'a, T: Send>(
        &'a self,
        py: Python,
        timeout: Option<Duration>,
        call: impl AsyncFnOnce(&Table) -> Result<T> + Send + 'a,
    ) -> Outcome<Job<'a, T>> {
        let open = self.current(py)?;
        Ok(Job::new(move |abandoned| {
            wait(&open.runtime, timeout, call(&open.table), |py| {
                abandoned.check()?;
                self.current(py).map(drop)
            })
        }))
    }

    pub fn spec(&self, py: Python) -> Outcome<TableSpec> {
        Ok(match &self.current(py)?.table {
            Table::Local(table) => table.spec().clone(),
            Table::Following(table) => table.spec().clone(),
            Table::Remote(table, _) => table.spec(),
        })
    }

    /// Only a served table has one.
    pub fn session(&self, py: Python) -> Outcome<Option<Session>> {
        Ok(if let Table::Remote(table, _) = &self.current(py)?.table { Some(table.session()) } else { None })
    }

    /// `work` gets the table's shard, if it has only one and that is in this process.
    pub fn with_sole_shard<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(Option<&Shard>) -> Result<T> + Send,
    ) -> Outcome<T> {
        let open = self.current(py)?;
        py.detach(move || {
            let shard = if let Table::Local(table) = &open.table { table.sole_shard() } else { None };
            Ok(work(shard.as_deref())?)
        })
    }

    /// The job gives the version of a serving table.
    pub fn lookup<'a>(
        &'a self,
        py: Python,
        lookup: Lookup<'a>,
        out: &'a mut [f32],
    ) -> Outcome<Job<'a, Option<CheckpointId>>> {
        self.job(py, self.timeout, async move |table| match table {
            Table::Local(table) => table.lookup_into(&lookup, out).await.map(|()| None),
            Table::Following(table) => table.lookup_into(&lookup, None, out).await.map(Some),
            Table::Remote(table, _) => table.lookup_into(&lookup, out).await,
        })
    }

    pub fn write<'a>(&'a self, py: Python, write: Write<'a>) -> Outcome<Job<'a, ()>> {
        self.job(py, self.timeout, async move |table| match table {
            // Another thread may change an array meanwhile, and the journal must match its checksums.
            Table::Local(table) if table.spec().durability == Durability::Journal => {
                table.write(&write.to_static()).await
            }
            Table::Local(table) => table.write(&write).await,
            Table::Following(table) => Err(read_only(table.name())),
            Table::Remote(table, _) => table.write(&write).await,
        })
    }

    pub fn prefetch(&self, py: Python, ids: &[i64]) -> Outcome<()> {
        self.job(py, self.timeout, either!(|table| table.prefetch(ids), table.prefetch(ids).await))?.run(py)
    }

    pub fn status(&self, py: Python) -> Outcome<TableStatus> {
        self.job(
            py,
            self.timeout,
            either!(|table| table.status(), table.check_sound().and(Ok(table.status().await))),
        )?
        .run(py)
    }

    pub fn checkpoint(&self, py: Python, request: &CheckpointRequest, wait: bool) -> Outcome<Checkpoint> {
        self.job(py, None, either!(|table| table.checkpoint(request, wait)))?.run(py)
    }

    pub fn restore(&self, py: Python, checkpoint: &str) -> Outcome<Checkpoint> {
        Ok(self.job(py, None, either!(|table| table.restore(checkpoint)))?.run(py)?.checkpoint)
    }

    pub fn checkpoints(&self, py: Python) -> Outcome<Vec<Checkpoint>> {
        self.job(py, None, either!(|table| table.checkpoints()))?.run(py)
    }

    pub fn delete_checkpoint(&self, py: Python, checkpoint: &str) -> Outcome<()> {
        self.job(py, None, either!(|table| table.delete_checkpoint(checkpoint)))?.run(py)
    }

    pub fn close(&self, py: Python) -> Outcome<()> {
        let open = self.open.lock().take().and_then(Open::unless_inherited);
        py.detach(move || match open.as_deref() {
            // Ctrl-C doesn't stop this: without a journal, that would lose writes.
            Some(Open { table: Table::Local(table), runtime, .. }) => Ok(runtime.block_on(table.close())?),
            Some(Open { table: Table::Following(table), runtime, .. }) => {
                runtime.block_on(table.close());
                Ok(())
            }
            _ => Ok(()),
        })
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.open.get_mut().take().and_then(Open::unless_inherited);
    }
}
