//! Where a serving table's replicas run, and what they say of themselves.

use std::ops::Range;
use std::time::Duration;

use embank_api::follow::ReplicaStatus;
use embank_api::status::ShardStatus;
use embank_api::{Code, Result, ensure};
use embank_client::Node;
use reqwest::Method;
use serde::{Deserialize, Serialize};

use crate::{Placement, TableConfig};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// The answer to `GET /v1/tables/{t}/shards/{i}/versions`.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// How many the node's manifest has.
    pub shards: u32,
    pub status: ReplicaStatus,
    /// Of the version that it serves.
    pub served: Vec<ShardStatus>,
}

pub struct Peers {
    table: String,
    pub shards: u32,
    /// The shards that this node runs.
    pub own: Range<u32>,
    /// This node's place in `nodes`, unless it runs every shard.
    pub index: Option<u32>,
    /// Node `n` runs replica `n / shards` of shard `n % shards`, so that more replicas move none.
    pub nodes: Vec<Node>,
}

impl Peers {
    pub fn of(config: &TableConfig) -> Result<Self> {
        let (table, spec) = (config.table.identity.name.clone(), &config.table.spec);
        let (shards, replicas) = (spec.shards, spec.replicas);
        let Placement::One { shard: index, peers } = &config.placement else {
            return Ok(Self { table, shards, own: 0..shards, index: None, nodes: Vec::new() });
        };
        let (count, needed) = (peers.len(), shards * replicas);
        ensure!(
            count >= needed as usize,
            InvalidConfig,
            "{shards} shards with {replicas} replicas take {needed} peers, but there are {count}"
        );
        ensure!(
            *index < needed,
            InvalidConfig,
            "--shard is {index}, but the table takes only {needed} peers"
        );
        let shard = index % shards;
        Ok(Self {
            table,
            shards,
            own: shard..shard + 1,
            index: Some(*index),
            nodes: peers[..needed as usize].to_vec(),
        })
    }

    /// Gives a status the place of the node at `index`.
    pub fn place(&self, index: u32, status: ReplicaStatus) -> ReplicaStatus {
        let address = self.nodes.get(index as usize).map(|node| node.url().into());
        ReplicaStatus { shard: index % self.shards, replica: index / self.shards, address, ..status }
    }

    /// In order, from the other nodes or from those of the same shard. One that doesn't answer says so.
    pub async fn reports(&self, all: bool) -> Vec<Report> {
        let is_asked =
            |index| Some(index) != self.index && (all || self.own.contains(&(index % self.shards)));
        let asked = (0..self.nodes.len() as u32).filter(|&index| is_asked(index)).map(|index| async move {
            let report = self.ask(index).await.unwrap_or_else(|error| {
                let status = ReplicaStatus { error: Some(error.message), ..ReplicaStatus::default() };
                Report { status, ..Report::default() }
            });
            Report { status: self.place(index, report.status), ..report }
        });
        futures::future::join_all(asked).await
    }

    /// As [`Self::reports`], of those that answer.
    pub async fn statuses(&self, all: bool) -> Vec<ReplicaStatus> {
        self.reports(all).await.into_iter().map(|report| report.status).filter(|it| it.reachable).collect()
    }

    async fn ask(&self, index: u32) -> Result<Report> {
        let (node, shard) = (&self.nodes[index as usize], (index % self.shards).to_string());
        let call = node.call(Method::GET, &["v1", "tables", &self.table, "shards", &shard, "versions"]);
        let late = |_| Code::Unavailable.error(format!("it didn't answer within {ANSWER_TIMEOUT:?}"));
        let report: Report = tokio::time::timeout(ANSWER_TIMEOUT, call.receive()).await.map_err(late)??;
        let (theirs, ours) = (report.shards, self.shards);
        ensure!(
            theirs == ours,
            InvalidConfig,
            "its manifest has {theirs} shards, but this node's has {ours}"
        );
        Ok(report)
    }
}
