//! The controller that runs each `EmbeddingTable` as a StatefulSet, with a pod for each replica of each shard.
//!
//! It is not on the data path: tables keep serving and checkpointing while it is down.

mod certificates;
mod checkpoints;
mod cluster;
mod conditions;
mod control;
mod crd;
mod errands;
mod leader;
mod metrics;
mod objects;
mod problem;
mod settings;
mod table;
mod tables;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use embank_api::{Code, Context, Result};
use tracing_subscriber::EnvFilter;

use settings::Settings;

/// Runs EmbeddingTable resources on Kubernetes.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Watch the cluster of the current kube context, or the one that this pod is in.
    Run(Box<Settings>),
    /// Print the CustomResourceDefinitions.
    Crd,
    /// Print the reference of their fields, in Markdown.
    Fields,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let filter = EnvFilter::try_from_env("EMBANK_LOG").unwrap_or_else(|_| "warn,embank=info".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.json().flatten_event(true).with_span_list(false).init();
    let outcome = match Command::parse() {
        Command::Run(settings) => run(*settings).await,
        Command::Crd => crd::yaml().and_then(print),
        Command::Fields => print(crd::reference()),
    };
    outcome.inspect_err(|error| tracing::error!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(settings: Settings) -> Result<()> {
    let client = kube::Client::try_default().await.or_code(Code::InvalidConfig, "finding the cluster")?;
    let tables = metrics::Tables::default();
    let published = settings.pod_monitor_labels.is_some().then(|| tables.clone());
    let work = control::run(client.clone(), settings.clone(), tables);
    tokio::select! {
        outcome = leader::lead(client, &settings.lease, &settings.identity, work) => outcome,
        outcome = metrics::serve(settings.listen, published) => outcome,
    }
}

fn print(text: String) -> Result<()> {
    std::io::stdout().write_all(text.as_bytes()).or_code(Code::Internal, "printing")
}
