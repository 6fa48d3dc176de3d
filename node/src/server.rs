//! The life of a node's process: listen, open the tables, serve, stop cleanly.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum_server::Handle;
use embank_api::{Code, Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

pub use crate::http::Tls;
use crate::http::{Access, App, Budget, Followers, Listener};
use crate::reshard::Member;
use crate::{TableConfig, Tokens};

/// How long requests in flight get to finish after a signal.
const DRAIN_TIME: Duration = Duration::from_secs(5);
const FAULT_CHECK_PAUSE: Duration = Duration::from_millis(250);

pub struct ServerConfig {
    pub listen: SocketAddr,
    pub tables: Vec<TableConfig>,
    /// Overrides `spec.follow.checkpoint`, and is read again as it changes.
    pub pin_file: Option<PathBuf>,
    pub tokens: Tokens,
    pub tls: Option<Tls>,
    pub max_connections: usize,
    /// How long a client may keep the node waiting.
    pub client_timeout: Duration,
    /// What the memory limit leaves beyond the tables' plan. Requests in flight take no more.
    pub spare_memory: u64,
}

/// Serves until SIGTERM or SIGINT, or until a shard can go on only by recovering.
pub async fn serve(config: ServerConfig) -> Result<()> {
    let ServerConfig {
        listen,
        mut tables,
        pin_file,
        tokens,
        tls,
        max_connections,
        client_timeout,
        spare_memory,
    } = config;
    let guarded = listen.ip().is_loopback() || tokens.admin.is_some();
    ensure!(guarded, InvalidConfig, "listening on {listen}, beyond loopback, needs a token in EMBANK_TOKEN");
    let mut names = BTreeSet::new();
    for name in tables.iter().map(|config| &config.table.identity.name) {
        ensure!(names.insert(name.clone()), InvalidConfig, "two tables are named {name}");
    }
    let mut terminate = signal(SignalKind::terminate()).or_code(Code::Internal, "watching for signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).or_code(Code::Internal, "watching for signals")?;

    // Many systems start a process with 1024 files, which connections alone could use up.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("can't raise the limit on open files: {error}");
    }

    // Listening comes first, so that probes are answered during a long recovery or restore.
    let mut reloads = JoinSet::new();
    let access = Access::load(tokens, &mut reloads).await?;
    let followers = Followers::start(&mut tables, pin_file.as_deref())?;
    let mut members = BTreeMap::new();
    for config in tables {
        let name = config.table.identity.name.clone();
        let member =
            Member::new(config, spare_memory).map_err(|error| error.within(format_args!("table {name}")))?;
        members.insert(name, member);
    }
    let app = Arc::new(App::new(members, followers, access, Budget::new(spare_memory, client_timeout)));
    let listener = Listener { address: listen, tls, max_connections, timeout: client_timeout };
    let handle = Handle::new();
    let mut server = tokio::spawn(listener.start(app.clone(), handle.clone(), &mut reloads).await?);
    let mut outcome = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        stopped = &mut server => Err(Code::Internal.error(format!("the listener stopped: {stopped:?}"))),
        fault = open_and_watch(&app) => fault,
    };

    tracing::info!("stopping");
    handle.graceful_shutdown(Some(DRAIN_TIME));
    if !server.is_finished() {
        let _ = server.await;
    }
    for table in app.members.values() {
        outcome = outcome.and(table.close().await);
    }
    for follower in app.followers.iter() {
        follower.close().await;
    }
    outcome
}

/// Ends only with an error.
async fn open_and_watch(app: &App) -> Result<()> {
    for (name, table) in &app.members {
        table.open().await.map_err(|error| error.within(format_args!("table {name}")))?;
        tracing::info!("table {name} is ready");
    }
    loop {
        app.members.values().try_for_each(|table| table.check_sound())?;
        app.followers.iter().try_for_each(|follower| follower.check_sound())?;
        tokio::time::sleep(FAULT_CHECK_PAUSE).await;
    }
}
