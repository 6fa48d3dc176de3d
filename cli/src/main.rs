//! The `embank` command.

mod bench;
mod checkpoint;
mod export;
mod files;
mod import;
mod inquire;
mod inspect;
mod output;
mod plan;
mod scale;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand};
use embank_api::{Code, Context, Result};
use embank_client::{Node, Options, Table};

/// glibc would keep a freed request's memory for good, once for each thread.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const AFTER_HELP: &str = "\
A token comes from EMBANK_TOKEN. The exit code is 0 on success, 1 on failure and 2 on wrong usage.";

/// Serves, trains and checkpoints embedding tables that are too large for GPU memory.
#[derive(Parser)]
#[command(name = "embank", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the tables of some manifests in this process.
    Serve(serve::Serve),
    /// Show a table's rows, shards and caches.
    Status(inquire::Status),
    /// Print the rows of some ids.
    Lookup(inquire::Lookup),
    /// Load rows from safetensors, Parquet or .npy files into a table.
    Import(import::Import),
    /// Write a table or a checkpoint to a safetensors, Parquet or .npy file.
    Export(export::Export),
    /// Take, list, verify, restore and delete checkpoints.
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Move a running table to another number of shards.
    Scale(scale::Scale),
    /// Measure a running table's rate and latency under a load of your choice.
    Bench(bench::Bench),
    /// Describe a checkpoint in a folder or a bucket, with no server.
    Inspect(inspect::Inspect),
    /// Print the GPU memory, RAM and disk that a shard needs.
    Plan(plan::Plan),
    /// Print a shell's completion script, as in: source <(embank completions bash)
    Completions { shell: clap_complete::Shell },
}

/// How to reach a node.
#[derive(Args)]
struct Connection {
    /// Any node of the table.
    #[arg(long, env = "EMBANK_URL", default_value = "http://127.0.0.1:7400")]
    url: String,
    #[command(flatten)]
    credentials: Credentials,
    /// Print JSON instead of text.
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct Credentials {
    /// A PEM file of the certificates to trust, instead of the system's.
    #[arg(long, env = "EMBANK_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
}

impl Credentials {
    /// The token comes only from `EMBANK_TOKEN`, since other users can read a command line.
    fn options(&self, patience: Duration) -> Result<Options> {
        let ca =
            self.ca.as_ref().map(|path| std::fs::read(path).or_code(Code::InvalidConfig, path.display()));
        Ok(Options { token: token("EMBANK_TOKEN"), ca: ca.transpose()?, patience, direct: false })
    }
}

fn token(variable: &str) -> Option<String> {
    std::env::var_os(variable).map(|token| token.to_string_lossy().into_owned())
}

impl Connection {
    const PATIENCE: Duration = Duration::from_secs(3);

    fn node(&self) -> Result<Node> {
        Node::new(&self.url, &self.credentials.options(Self::PATIENCE)?)
    }

    /// For work that should outlast a node's restart.
    fn patient_options(&self) -> Result<Options> {
        self.credentials.options(Options::default().patience)
    }

    async fn table(&self, name: &str) -> Result<Table> {
        Table::connect(&self.url, name, &self.credentials.options(Self::PATIENCE)?).await
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "embank", &mut script);
    output::print(String::from_utf8_lossy(&script))
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(serve) => serve.run().await,
        Command::Status(status) => status.run().await,
        Command::Lookup(lookup) => lookup.run().await,
        Command::Import(import) => import.run().await,
        Command::Export(export) => export.run().await,
        Command::Completions { shell } => print_completions(shell),
        Command::Scale(scale) => scale.run().await,
        Command::Bench(bench) => bench.run().await,
        Command::Plan(plan) => plan.run().await,
        Command::Inspect(inspect) => inspect.run().await,
        Command::Checkpoint(command) => command.run().await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::warn(error);
            ExitCode::FAILURE
        }
    }
}
