//! A shard as its table's other parts see it: in this process, or behind a peer's URL.

use embank_api::checkpoint::{CheckpointId, RowsQuery};
use embank_api::manifest::{STANDALONE_UID, TableDefinition, TableIdentity};
use embank_api::request::{Import, Lookup, Write};
use embank_api::spec::RowLayout;
use embank_api::status::{Knowledge, ShardStatus, Transfer};
use embank_api::{Code, Context, Error, Result};
use embank_client::RemoteShard;
use embank_client::route::{Destination, Guards};
use embank_engine::{Past, Restoration};
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use crate::local::LocalShard;

pub enum Place {
    Local(Box<LocalShard>),
    Remote(RemoteShard),
}

/// What all shards of a table must agree on. A peer with another manifest is refused.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub table: TableIdentity,
    /// See [`Sharding::generation`](embank_api::reshard::Sharding::generation).
    pub generation: u64,
    pub shards: u32,
    #[serde(flatten)]
    pub layout: RowLayout,
}

impl Membership {
    pub fn of(TableDefinition { identity, spec }: &TableDefinition, generation: u64) -> Self {
        Self { table: identity.clone(), generation, shards: spec.shards, layout: spec.layout() }
    }

    pub fn is_standalone(&self) -> bool {
        self.table.uid == STANDALONE_UID
    }

    /// A standalone table has no uid of its own, so its birth keeps its checkpoints apart from those
    /// of another table of the same name.
    pub fn in_bucket(&self, first_birth: u64) -> TableIdentity {
        let uid = if self.is_standalone() { first_birth.to_string() } else { self.table.uid.clone() };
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

/// Any but `Cut` may be given again.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Order {
    /// Gives a [`Report`].
    Status,
    /// Gives the shard's [`Past`].
    Past,
    /// Fixes the contents of a checkpoint, for a client that last saw this epoch.
    Cut(CheckpointId, Option<u64>),
    /// Waits until the checkpoint is on disk and sealed, and gives its [`Size`].
    Finish(CheckpointId),
    /// Gives what was [`Uploaded`](crate::bucket::Uploaded), once the bucket has all of it.
    Upload(CheckpointId),
    /// Removes the local checkpoints that aren't wanted.
    Keep(Wanted),
    /// Reads the copies of a checkpoint back, and gives the bytes of the local one and the bucket's.
    Verify { id: CheckpointId, local: bool, uploaded: bool },
    /// Gets a checked copy ready, and goes on serving.
    Stage(Restoration),
    /// Stops serving until `Switch`, restarts included.
    Hold(Restoration),
    /// Serves the staged copy. Like the two before, it gives the shard's [`Knowledge`].
    Switch(Restoration),
    /// Gives the [`Restoration`] that the shard is held for, if any.
    Held,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    pub checkpoints: Vec<CheckpointId>,
    /// Later ones are left alone, since this order may be overtaken by a cut.
    pub up_to: CheckpointId,
    pub staged: Vec<CheckpointId>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub status: ShardStatus,
    pub transfers: Vec<Transfer>,
    pub past: Past,
}

#[derive(Serialize, Deserialize)]
pub struct Size {
    pub rows: u64,
    pub bytes: u64,
}

impl Place {
    pub fn local(&self) -> Option<&LocalShard> {
        match self {
            Self::Local(shard) => Some(shard),
            Self::Remote(_) => None,
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &PeerRequest) -> Result<T> {
        match self {
            Self::Local(shard) => {
                serde_json::from_value(shard.obey(request).await?).or_code(Code::Internal, "a shard's answer")
            }
            Self::Remote(remote) => ask_peer(remote, request).await,
        }
    }

    pub async fn checkpoint_rows(&self, id: &CheckpointId, query: &RowsQuery) -> Result<Import<'static>> {
        match self {
            Self::Local(shard) => shard.copies.rows(id, query).await,
            Self::Remote(peer) => {
                let shard = peer.shard.map(|shard| (shard, peer.shards));
                peer.node.checkpoint_rows_of(&peer.table, shard, id, query).await.map_err(passing)
            }
        }
    }
}

pub async fn ask_peer<T: DeserializeOwned>(peer: &RemoteShard, request: &PeerRequest) -> Result<T> {
    let shard = peer.shard.expect("a peer is one shard").to_string();
    let call = peer.node.call(Method::POST, &["v1", "tables", &peer.table, "shards", &shard]).json(request);
    let is_quick = matches!(request.order, Order::Status | Order::Past | Order::Held);
    let call = if is_quick { call } else { call.unhurried() };
    call.receive().await.map_err(|error| error.within(format_args!("shard {shard}")))
}

/// A peer that has moved to another number of shards is a moment ahead of this node, or behind it.
fn passing(error: Error) -> Error {
    if error.code == Code::WrongShard { Code::Unavailable.error(error.message) } else { error }
}

impl Destination for Place {
    fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(_))
    }

    async fn lookup(&self, lookup: &Lookup<'_>, epoch: Option<u64>, out: &mut [f32]) -> Result<()> {
        match self {
            Self::Local(local) => block_in_place(|| local.slot.admit(epoch)?.lookup(lookup, out)),
            Self::Remote(remote) => remote.lookup(lookup, epoch, out).await.map_err(passing),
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
            Self::Local(local) => block_in_place(|| local.slot.write(write, guards)),
            Self::Remote(remote) => remote.write(write, guards).await.map_err(passing),
        }
    }

    async fn prefetch(&self, ids: &[i64], epoch: Option<u64>) -> Result<()> {
        match self {
            Self::Local(local) => local.slot.admit(epoch)?.prefetch(ids),
            Self::Remote(remote) => remote.prefetch(ids, epoch).await.map_err(passing),
        }
    }
}
