//! `embank serve`.

use std::io::IsTerminal;
use std::net::ToSocketAddrs;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use embank_api::manifest::STANDALONE_UID;
use embank_api::spec::MAX_SHARDS;
use embank_api::{Code, Context, Result, ensure};
use embank_client::{Node, Options};
use embank_node::{Placement, ServerConfig, TableConfig, Tls, Tokens, Workers, read_manifest};
use tracing_subscriber::EnvFilter;

use crate::{Credentials, token};

#[derive(Args)]
#[command(after_help = "Tokens come from EMBANK_TOKEN (admin), EMBANK_WRITE_TOKEN and EMBANK_READ_TOKEN.")]
pub struct Serve {
    /// Files with EmbeddingTable documents.
    #[arg(short = 'f', long = "file", value_name = "MANIFEST", required = true, num_args = 1..)]
    manifests: Vec<PathBuf>,
    /// Where the tables keep their data.
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Any address beyond loopback needs a token.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400")]
    listen: String,
    /// Run only this shard of each table. With replicas, node I runs shard I modulo their count.
    #[arg(long, value_name = "I", requires = "nodes")]
    shard: Option<u32>,
    /// The URL of every shard's node in order, this one included. Clients use them too.
    #[arg(long, value_name = "URL,...", value_delimiter = ',', requires = "shard", group = "nodes")]
    peers: Vec<String>,
    /// In place of --peers, a URL in which {} stands for a node's number.
    #[arg(long, value_name = "URL", requires = "shard", group = "nodes")]
    peer_pattern: Option<String>,
    /// In place of spec.shards.
    #[arg(long, env = "EMBANK_SHARDS", value_name = "N")]
    shards: Option<u32>,
    /// A file that holds `latest` or a checkpoint, in place of spec.follow.checkpoint. It is read again
    /// when it changes.
    #[arg(long, value_name = "FILE")]
    pin_file: Option<PathBuf>,
    /// Tells these tables from others of the same name, in the data folder and in the bucket.
    /// Without it, the bucket tells them apart by when they were created.
    #[arg(long, default_value = STANDALONE_UID)]
    uid: String,
    /// A file that exists once the tables have been created. If it does and a shard has no data,
    /// the disk was lost, and the node stops instead of starting that shard empty.
    #[arg(long, value_name = "FILE")]
    created_marker: Option<PathBuf>,
    /// A folder with further tokens in the files adminToken, writeToken and readToken, which are read
    /// again when they change.
    #[arg(long, value_name = "DIR")]
    token_dir: Option<PathBuf>,
    /// Serve TLS with this PEM certificate chain. It is read again when it changes.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM key of that certificate.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    credentials: Credentials,
    /// The most cores that one request uses. Defaults to all.
    #[arg(long, env = "EMBANK_THREADS")]
    threads: Option<NonZero<usize>>,
    /// Connections past this many, and two for each peer, are refused.
    #[arg(long, env = "EMBANK_MAX_CONNECTIONS", value_name = "N", default_value = "1024")]
    max_connections: NonZero<u16>,
    /// How long a client may keep the node waiting, in the middle of a request or its reply.
    #[arg(long, env = "EMBANK_CLIENT_TIMEOUT", value_name = "SECONDS", default_value = "30")]
    client_timeout: NonZero<u16>,
    /// How to write the log. EMBANK_LOG sets its level.
    #[arg(long, env = "EMBANK_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        let filter = EnvFilter::try_from_env("EMBANK_LOG").unwrap_or_else(|_| "info".into());
        let log =
            tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
        if self.log_format == LogFormat::Text {
            log.with_ansi(std::io::stderr().is_terminal()).init();
            return self.serve().await;
        }
        log.json().flatten_event(true).init();
        // Returning the error would print it as text.
        if let Err(error) = self.serve().await {
            tracing::error!("{error}");
            std::process::exit(1);
        }
        Ok(())
    }

    fn nodes(&self, options: &Options) -> Result<Vec<Node>> {
        let Some(pattern) = &self.peer_pattern else {
            return self.peers.iter().map(|url| Node::new(url, options)).collect();
        };
        ensure!(pattern.contains("{}"), InvalidConfig, "--peer-pattern has no {{}} for a node's number");
        let url = |node: u32| pattern.replace("{}", &node.to_string());
        let first = Node::new(&url(0), options)?;
        // A number may make too large a port, and then so do all after it.
        Ok((0..MAX_SHARDS).map_while(|node| first.at(&url(node)).ok()).collect())
    }

    async fn serve(self) -> Result<()> {
        // A node doesn't retry what it forwards: only the client knows whether that is safe.
        let options = self.credentials.options(Duration::ZERO)?;
        let peers = self.nodes(&options)?;
        let placement = self.shard.map_or(Placement::All, |shard| Placement::One { shard, peers });
        let workers = Arc::new(Workers::new(self.threads)?);
        let mut tables = Vec::new();
        for path in &self.manifests {
            for mut table in read_manifest(path)? {
                table.identity.uid = self.uid.clone();
                table.spec.shards = self.shards.unwrap_or(table.spec.shards);
                table.spec.validate()?;
                let (data_dir, placement) = (self.data_dir.clone(), placement.clone());
                tables.push(TableConfig {
                    table,
                    data_dir,
                    created_marker: self.created_marker.clone(),
                    placement,
                    workers: workers.clone(),
                });
            }
        }
        let spare_memory = crate::plan::check_fits(&tables)?;
        let nodes = tables.iter().map(|it| it.table.spec.shards as usize).fold(self.peers.len(), usize::max);
        let place = format!("--listen {}", self.listen);
        let listen = self.listen.to_socket_addrs().or_code(Code::InvalidConfig, &place)?.next();
        embank_node::serve(ServerConfig {
            listen: listen.ok_or_else(|| Code::InvalidConfig.error(format!("{place} names no address")))?,
            tables,
            pin_file: self.pin_file,
            spare_memory,
            tokens: Tokens {
                admin: options.token,
                write: token("EMBANK_WRITE_TOKEN"),
                read: token("EMBANK_READ_TOKEN"),
                folder: self.token_dir,
            },
            max_connections: usize::from(self.max_connections.get()) + 2 * self.shard.map_or(0, |_| nodes),
            client_timeout: Duration::from_secs(self.client_timeout.get().into()),
            tls: self.tls_cert.zip(self.tls_key).map(|(certificate, key)| Tls { certificate, key }),
        })
        .await
    }
}
