//! The socket, TLS, and the limits on a connection.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum_server::Handle;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use embank_api::{Code, Context, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use tokio::task::JoinSet;

use super::connections::Gate;
use super::reload::Files;
use super::{App, crowded_router, router};

/// The most that a connection buffers, and so the limit on a request's headers.
const BUFFER_BYTES: usize = 128 << 10;
/// By default this outlasts the 90 s for which our clients keep an idle connection, so that they
/// don't send on one that is being closed.
const IDLE_TIMEOUTS: u32 = 4;

pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub struct Listener {
    pub address: SocketAddr,
    pub tls: Option<Tls>,
    pub max_connections: usize,
    /// How long a client may keep the node waiting.
    pub timeout: Duration,
}

impl Listener {
    /// Binds the address, and gives the future that serves it.
    pub async fn start(
        self,
        app: Arc<App>,
        handle: Handle<SocketAddr>,
        reloads: &mut JoinSet<()>,
    ) -> Result<BoxFuture<'static, std::io::Result<()>>> {
        let Self { address, tls, max_connections, timeout } = self;
        let socket = tokio::net::TcpListener::bind(address)
            .await
            .or_code(Code::InvalidConfig, format_args!("listening on {address}"))?;
        let bound = socket.local_addr().or_code(Code::Internal, "the listener's address")?;
        // HTTP/2 would put many requests on one connection, past the bound.
        let mut server = axum_server::Server::from_listener(socket)
            .handle(handle)
            .http1_only()
            .first_request_timeout(timeout);
        server.http_builder().http1().max_buf_size(BUFFER_BYTES).header_read_timeout(IDLE_TIMEOUTS * timeout);
        let gate = Gate::new(max_connections, timeout, crowded_router(app.clone()));
        let service = router(app).into_make_service();
        let Some(tls) = tls else {
            tracing::info!("listening on http://{bound}");
            return Ok(server.acceptor(gate).serve(service).boxed());
        };
        let acceptor =
            RustlsAcceptor::new(tls.load(reloads).await?).handshake_timeout(timeout).acceptor(gate);
        tracing::info!("listening on https://{bound}");
        Ok(server.acceptor(acceptor).serve(service).boxed())
    }
}

impl Tls {
    async fn load(self, reloads: &mut JoinSet<()>) -> Result<RustlsConfig> {
        embank_client::install_tls_provider();
        let names = format!("{} and {}", self.certificate.display(), self.key.display());
        let files = Files([self.certificate, self.key]);
        let contents = files.read().await?;
        let parse = async |names: &str, [certificate, key]: [Vec<u8>; 2]| {
            let parsed =
                RustlsConfig::from_pem(certificate, key).await.or_code(Code::InvalidConfig, names)?;
            let mut config = Arc::unwrap_or_clone(parsed.get_inner());
            // The library would offer HTTP/2.
            config.alpn_protocols = vec![b"http/1.1".to_vec()];
            Ok(Arc::new(config))
        };
        let config = RustlsConfig::from_config(parse(&names, contents.clone()).await?);
        let live = config.clone();
        reloads.spawn(async move {
            let take = |contents| parse(&names, contents).map_ok(|new| live.reload_from_config(new));
            files.follow("certificate", contents, take).await;
        });
        Ok(config)
    }
}
