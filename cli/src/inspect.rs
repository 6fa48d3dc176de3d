//! `embank inspect`, and how other commands reach a checkpoint with no server.

use std::path::PathBuf;

use clap::Args;
use embank_api::Result;
use embank_api::checkpoint::CheckpointList;
use embank_api::spec::ObjectStore;
use embank_node::{CheckpointReader, CheckpointSource, Progress};
use serde_json::json;

use crate::checkpoint::{describe, describe_verified, with_bar};
use crate::output::{columns, mebibytes, or_dash, print, print_json};

/// How to reach a bucket. Its keys come from the cloud's usual variables.
#[derive(Args)]
pub struct Location {
    /// The address of a compatible service, such as MinIO.
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The region of an S3 bucket.
    #[arg(long)]
    region: Option<String>,
    /// Allow an endpoint without TLS.
    #[arg(long)]
    allow_http: bool,
    /// Use the identity of the machine instead of keys.
    #[arg(long)]
    ambient_credentials: bool,
    /// Where a checkpoint from a bucket is kept while it is read. Defaults to the temporary folder.
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
}

impl Location {
    fn store(&self, path_or_url: &str) -> ObjectStore {
        ObjectStore {
            endpoint: self.endpoint.clone(),
            region: self.region.clone(),
            allow_http: self.allow_http,
            ambient_credentials: self.ambient_credentials,
            ..ObjectStore::at(path_or_url)
        }
    }

    pub async fn open(&self, path_or_url: &str, which: Option<&str>) -> Result<CheckpointReader> {
        let (source, progress) =
            (CheckpointSource::find(&self.store(path_or_url), which).await?, Progress::default());
        with_bar("downloading", bytes_of(&progress), source.open(self.scratch.as_deref(), &progress)).await
    }
}

fn bytes_of(progress: &Progress) -> impl AsyncFn() -> (u64, u64) {
    async || (progress.done_bytes(), progress.total_bytes())
}

#[derive(Args)]
pub struct Inspect {
    /// A checkpoint's URL, or a data folder, table's folder or bucket that holds one table.
    #[arg(value_name = "PATH_OR_URL")]
    place: String,
    /// An id, a name or step=N. Defaults to the newest complete one.
    checkpoint: Option<String>,
    /// List the table's checkpoints instead.
    #[arg(long, conflicts_with_all = ["checkpoint", "verify"])]
    list: bool,
    /// Also read all of it back, and check every hash.
    #[arg(long)]
    verify: bool,
    /// Print JSON instead of text.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    location: Location,
}

impl Inspect {
    pub async fn run(self) -> Result<()> {
        let store = self.location.store(&self.place);
        if self.list {
            let checkpoints = CheckpointSource::list(&store).await?;
            return if self.json {
                print_json(&CheckpointList { checkpoints })
            } else {
                print(describe(&checkpoints))
            };
        }
        let (source, progress) =
            (CheckpointSource::find(&store, self.checkpoint.as_deref()).await?, Progress::default());
        let verified = match self.verify {
            true => Some(with_bar("verifying", bytes_of(&progress), source.verify(&progress)).await?),
            false => None,
        };
        let (checkpoint, layout, shards) = (source.checkpoint(), json!(source.layout()), source.shards());
        if self.json {
            return print_json(
                &json!({"checkpoint": checkpoint, "layout": layout, "shards": shards, "verified": self.verify}),
            );
        }
        let facts = [
            ("name", or_dash(checkpoint.name.as_ref())),
            ("step", or_dash(checkpoint.step)),
            ("created", checkpoint.created_at.to_string()),
            ("rows", or_dash(checkpoint.rows)),
            ("MiB", or_dash(checkpoint.bytes.map(mebibytes))),
            ("shards", shards.to_string()),
            ("url", or_dash(checkpoint.url.as_ref())),
        ];
        let shape = layout.as_object().into_iter().flatten();
        let shape =
            shape.map(|(field, value)| (&**field, value.as_str().map_or(value.to_string(), String::from)));
        let rows = facts.into_iter().chain(shape).map(|(field, value)| [field.into(), value]);
        print(columns(["checkpoint", checkpoint.id.as_str()], rows))?;
        verified.iter().try_for_each(|verified| print(describe_verified(verified)))
    }
}
