//! `embank serve`.

use std::io::IsTerminal;
use std::net::ToSocketAddrs;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use embank_api::manifest::STANDALONE_UID;
use embank_api::{Code, Context, Result};
use embank_client::Node;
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
    /// Run only this shard of each table.
    #[arg(long, value_name = "I", requires = "peers")]
    shard: Option<u32>,
    /// The URL of every shard's node in order, this one included. Clients use them too.
    #[arg(long, value_name = "URL,...", value_delimiter = ',', requires = "shard")]
    peers: Vec<String>,
    /// Tells these tables from others of the same name, in the data folder and in the bucket.
    /// Without it, the bucket tells them apart by when they were created.
    #[arg(long, default_value = STANDALONE_UID)]
    uid: String,
    /// A file that exists once the tables have been created. If it does and a shard has no data,
    /// the disk was lost, and the node stops instead of starting that shard empty.
    #[arg(long, value_name = "FILE")]
    created_marker: Option<PathBuf>,
    /// Serve TLS with this PEM certificate chain.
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
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        let filter = EnvFilter::try_from_env("EMBANK_LOG").unwrap_or_else(|_| "info".into());
        let colour = std::io::stderr().is_terminal();
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_target(false)
            .with_ansi(colour)
            .with_writer(std::io::stderr)
            .init();

        // A node doesn't retry what it forwards: only the client knows whether that is safe.
        let options = self.credentials.options(Duration::ZERO)?;
        let peers = self.peers.iter().map(|url| Node::new(url, &options)).collect::<Result<_>>()?;
        let placement = self.shard.map_or(Placement::All, |shard| Placement::One { shard, peers });
        let workers = Arc::new(Workers::new(self.threads)?);
        let mut tables = Vec::new();
        for path in &self.manifests {
            for mut table in read_manifest(path)? {
                table.identity.uid = self.uid.clone();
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
        let place = format!("--listen {}", self.listen);
        let listen = self.listen.to_socket_addrs().or_code(Code::InvalidConfig, &place)?.next();
        embank_node::serve(ServerConfig {
            listen: listen.ok_or_else(|| Code::InvalidConfig.error(format!("{place} names no address")))?,
            tables,
            tokens: Tokens {
                admin: options.token,
                write: token("EMBANK_WRITE_TOKEN"),
                read: token("EMBANK_READ_TOKEN"),
            },
            tls: self.tls_cert.zip(self.tls_key).map(|(certificate, key)| Tls { certificate, key }),
        })
        .await
    }
}
