//! A shard as its table's other parts see it: in this process, or behind a peer's URL.

use embank_api::checkpoint::{CheckpointId, StoredFile};
use embank_api::manifest::{STANDALONE_UID, TableIdentity};
use embank_api::request::{Lookup, Write};
use embank_api::spec::RowLayout;
use embank_api::status::{Knowledge, ShardStatus};
use embank_api::{Code, Context, Result};
use embank_client::RemoteShard;
use embank_client::route::{Destination, Guards};
use embank_engine::Shard;
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::bucket::Bucket;

pub enum Place {
    Local(Box<Shard>, Option<Bucket>),
    Remote(RemoteShard),
}

/// What all shards of a table must agree on. A peer with another manifest is refused.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub table: TableIdentity,
    pub shards: u32,
    #[serde(flatten)]
    pub layout: RowLayout,
}

impl Membership {
    /// A standalone table has no uid of its own, so its birth keeps its checkpoints apart from those
    /// of another table of the same name.
    pub fn in_bucket(&self, first_birth: u64) -> TableIdentity {
        let uid =
            if self.table.uid == STANDALONE_UID { first_birth.to_string() } else { self.table.uid.clone() };
        TableIdentity { uid, ..self.table.clone() }
    }
}

/// The body of `POST /v1/tables/{t}/shards/{i}`, by which nodes direct each other.
#[derive(Serialize, Deserialize)]
pub struct PeerRequest {
    pub membership: Membership,
    pub knowledge: Option<Knowledge>,
    pub order: Order,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Order {
    /// Gives a [`Report`].
    Status,
    /// Gives the checkpoint that the shard was created from, if any.
    Origin,
    /// Fixes the contents of a checkpoint, for a client that last saw this epoch.
    Cut(CheckpointId, Option<u64>),
    /// Waits until the checkpoint is on disk, and gives its [`Size`].
    Finish(CheckpointId),
    /// Gives the [`StoredFile`]s, once the bucket has them.
    Upload(CheckpointId),
    /// Removes the local copy, if there is one.
    Remove(CheckpointId),
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub status: ShardStatus,
    pub birth: u64,
    pub knowledge: Knowledge,
}

#[derive(Serialize, Deserialize)]
pub struct Size {
    pub rows: u64,
    pub bytes: u64,
}

impl Place {
    pub fn local(&self) -> Option<&Shard> {
        match self {
            Self::Local(shard, _) => Some(shard),
            Self::Remote(_) => None,
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &PeerRequest) -> Result<T> {
        match self {
            Self::Local(shard, bucket) => {
                let answer = obey(shard, bucket.as_ref(), request).await?;
                serde_json::from_value(answer).or_code(Code::Internal, "a shard's answer")
            }
            Self::Remote(remote) => ask_peer(remote, request).await,
        }
    }
}

pub async fn ask_peer<T: DeserializeOwned>(peer: &RemoteShard, request: &PeerRequest) -> Result<T> {
    let shard = peer.shard.expect("a peer is one shard").to_string();
    let call = peer.node.call(Method::POST, &["v1", "tables", &peer.table, "shards", &shard]).json(request);
    let call = if matches!(request.order, Order::Status | Order::Origin) { call } else { call.unhurried() };
    call.receive().await.map_err(|error| error.within(format_args!("shard {shard}")))
}

async fn obey(shard: &Shard, bucket: Option<&Bucket>, request: &PeerRequest) -> Result<Value> {
    let knowledge = block_in_place(|| shard.learn(&request.knowledge.clone().unwrap_or_default()))?;
    Ok(match &request.order {
        Order::Status => {
            json!(block_in_place(|| Report { status: shard.status(), birth: shard.birth(), knowledge }))
        }
        Order::Origin => json!(shard.origin()),
        Order::Cut(id, epoch) => {
            shard.epoch().admit(*epoch)?;
            json!(block_in_place(|| shard.begin_checkpoint(id))?)
        }
        Order::Finish(id) => {
            let local = block_in_place(|| shard.local_checkpoint(id))?;
            json!(Size { rows: local.rows, bytes: local.bytes })
        }
        Order::Upload(id) => {
            let bucket = bucket
                .ok_or_else(|| Code::InvalidConfig.error("this shard's manifest has no objectStore"))?;
            let first_birth =
                knowledge.births.first().ok_or_else(|| Code::Unavailable.error("the shards haven't met"))?;
            let bucket = bucket.for_table(&request.membership.in_bucket(*first_birth));
            let files: Vec<StoredFile> =
                bucket.upload(block_in_place(|| shard.local_checkpoint(id))?.files).await?;
            json!(files)
        }
        Order::Remove(id) => json!(block_in_place(|| shard.remove_checkpoint(id))?),
    })
}

impl Destination for Place {
    fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(_))
    }

    async fn lookup(&self, lookup: &Lookup<'_>, epoch: Option<u64>, out: &mut [f32]) -> Result<()> {
        match self {
            Self::Local(shard, _) => {
                shard.epoch().admit(epoch).and_then(|()| block_in_place(|| shard.lookup(lookup, out)))
            }
            Self::Remote(remote) => remote.lookup(lookup, epoch, out).await,
        }
    }

    fn check_write(&self, write: &Write) -> Result<()> {
        match self {
            Self::Local(..) => Ok(()),
            Self::Remote(remote) => remote.check_write(write),
        }
    }

    async fn write(&self, write: &Write<'_>, guards: Guards<'_>) -> Result<()> {
        match self {
            Self::Local(shard, _) => {
                shard.epoch().admit(guards.epoch)?;
                block_in_place(|| shard.write(write, guards.retry_key))
            }
            Self::Remote(remote) => remote.write(write, guards).await,
        }
    }

    async fn prefetch(&self, ids: &[i64], epoch: Option<u64>) -> Result<()> {
        match self {
            Self::Local(shard, _) => shard.epoch().admit(epoch).and_then(|()| shard.prefetch(ids)),
            Self::Remote(remote) => remote.prefetch(ids, epoch).await,
        }
    }
}
