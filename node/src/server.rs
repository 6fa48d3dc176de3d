//! The life of a node's process: listen, open the tables, serve, stop cleanly.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum_server::Handle;
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use embank_api::{Code, Context, Result, ensure};
use futures::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::http::{App, router};
use crate::{Table, TableConfig, Tokens};

/// How long requests in flight get to finish after a signal.
const DRAIN_TIME: Duration = Duration::from_secs(5);
const FAULT_CHECK_PAUSE: Duration = Duration::from_millis(250);

pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub struct ServerConfig {
    pub listen: SocketAddr,
    pub tables: Vec<TableConfig>,
    pub tokens: Tokens,
    pub tls: Option<Tls>,
}

/// Serves until SIGTERM or SIGINT, or until a shard can go on only by recovering.
pub async fn serve(config: ServerConfig) -> Result<()> {
    let ServerConfig { listen, tables, tokens, tls } = config;
    tokens.validate()?;
    let guarded = listen.ip().is_loopback() || tokens.admin.is_some();
    ensure!(guarded, InvalidConfig, "listening on {listen}, beyond loopback, needs a token in EMBANK_TOKEN");
    let mut names = BTreeSet::new();
    for name in tables.iter().map(|config| &config.table.identity.name) {
        ensure!(names.insert(name.clone()), InvalidConfig, "two tables are named {name}");
    }
    let mut terminate = signal(SignalKind::terminate()).or_code(Code::Internal, "watching for signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).or_code(Code::Internal, "watching for signals")?;

    // Listening comes first, so that probes are answered during a long recovery or restore.
    let app = Arc::new(App::new(names.into_iter(), tokens));
    let handle = Handle::new();
    let mut server = tokio::spawn(listen_on(listen, tls, app.clone(), handle.clone()).await?);
    let mut outcome = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        stopped = &mut server => Err(Code::Internal.error(format!("the listener stopped: {stopped:?}"))),
        fault = open_and_watch(&app, tables) => fault,
    };

    tracing::info!("stopping");
    handle.graceful_shutdown(Some(DRAIN_TIME));
    if !server.is_finished() {
        let _ = server.await;
    }
    for table in app.tables.values().filter_map(|table| table.get()) {
        outcome = outcome.and(table.close().await);
    }
    outcome
}

async fn listen_on(
    address: SocketAddr,
    tls: Option<Tls>,
    app: Arc<App>,
    handle: Handle<SocketAddr>,
) -> Result<impl Future<Output = std::io::Result<()>> + use<>> {
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .or_code(Code::InvalidConfig, format_args!("listening on {address}"))?;
    let bound = listener.local_addr().or_code(Code::Internal, "the listener's address")?;
    let server = axum_server::Server::from_listener(listener).handle(handle);
    let service = router(app).into_make_service();
    let Some(Tls { certificate, key }) = tls else {
        tracing::info!("listening on http://{bound}");
        return Ok(server.acceptor(NoDelayAcceptor::new()).serve(service).boxed());
    };
    embank_client::install_tls_provider();
    let files = format!("{} and {}", certificate.display(), key.display());
    let tls = RustlsConfig::from_pem_file(certificate, key).await.or_code(Code::InvalidConfig, files)?;
    tracing::info!("listening on https://{bound}");
    Ok(server.acceptor(RustlsAcceptor::new(tls).acceptor(NoDelayAcceptor::new())).serve(service).boxed())
}

/// Ends only with an error.
async fn open_and_watch(app: &App, configs: Vec<TableConfig>) -> Result<()> {
    let mut tables = Vec::new();
    for config in configs {
        let name = config.table.identity.name.clone();
        let table =
            Arc::new(Table::open(config).await.map_err(|error| error.within(format_args!("table {name}")))?);
        tables.push(app.tables[&name].get_or_init(|| table));
        tracing::info!("table {name} is ready");
    }
    loop {
        tables.iter().try_for_each(|table| table.check_sound())?;
        tokio::time::sleep(FAULT_CHECK_PAUSE).await;
    }
}
