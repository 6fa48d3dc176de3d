//! A shard as its table's other parts see it: in this process, or behind a peer's URL.

use embank_api::checkpoint::{CheckpointId, StoredFile};
use embank_api::manifest::TableIdentity;
use embank_api::request::{Lookup, Write};
use embank_api::spec::RowLayout;
use embank_api::status::{Epoch, ShardStatus};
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

/// The body of `POST /v1/tables/{t}/shards/{i}`, by which nodes direct each other.
#[derive(Serialize, Deserialize)]
pub struct PeerRequest {
    pub membership: Membership,
    /// The newest epoch that the sender knows of.
    pub epoch: Option<Epoch>,
    pub order: Order,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Order {
    /// Gives a [`ShardStatus`].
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
                let answer = obey(shard, bucket.as_ref(), &request.order).await?;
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

async fn obey(shard: &Shard, bucket: Option<&Bucket>, order: &Order) -> Result<Value> {
    Ok(match order {
        Order::Status => json!(block_in_place(|| shard.status())),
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

/// All shards of a table, and the newest epoch that any of them is known to have.
pub struct Shards {
    pub places: Vec<Place>,
    pub membership: Membership,
    epoch: parking_lot::RwLock<Epoch>,
}

impl Shards {
    pub fn new(places: Vec<Place>, membership: Membership) -> Self {
        let epoch = places.iter().filter_map(Place::local).map(Shard::epoch).max().cloned();
        Self { places, membership, epoch: epoch.unwrap_or_else(Epoch::first).into() }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch.read().clone()
    }

    pub fn learn(&self, epoch: &Epoch) {
        let mut known = self.epoch.write();
        if *epoch > *known {
            *known = epoch.clone();
        }
    }

    /// Gives every shard the order, and lets each finish even if another fails.
    pub async fn ask_all<T: DeserializeOwned>(&self, order: Order) -> Result<Vec<T>> {
        let request = PeerRequest { membership: self.membership.clone(), epoch: Some(self.epoch()), order };
        let mut answers = Vec::new();
        // Peers first: a local shard does its work when it is first polled.
        let mut places: Vec<_> = self.places.iter().enumerate().collect();
        places.sort_by_key(|(_, place)| !place.is_remote());
        for &(index, place) in &places {
            let request = &request;
            answers.push(async move { (index, place.ask::<T>(request).await) });
        }
        let mut answers = futures::future::join_all(answers).await;
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// Also tells every peer our epoch, and learns theirs.
    pub async fn statuses(&self) -> Result<Vec<ShardStatus>> {
        let statuses: Vec<ShardStatus> = self.ask_all(Order::Status).await?;
        statuses.iter().for_each(|status| self.learn(&status.epoch));
        Ok(statuses)
    }
}
