//! Calls to one of a table's nodes.

use std::time::Duration;

use embank_api::checkpoint::{Checkpoint, CheckpointRequest};
use embank_api::reshard::ShardCount;
use embank_api::status::TableStatus;
use embank_api::{Code, Context, Result};
use embank_client::route::Guards;
use embank_client::{Node, Options};

use super::Children;
use crate::objects::secrets::{self, CA_CERTIFICATE, PEER_TOKEN};

/// The next call waits for this one to end.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct TableNode {
    node: Node,
    table: String,
}

impl TableNode {
    pub async fn connect(children: &Children<'_>, pod: &str) -> Result<Self> {
        let table = children.table;
        let read = async |name: String, key: &str| {
            let secret =
                children.cluster.get(children.namespace(), &name).await.or_code(Code::Unavailable, &name)?;
            let secret =
                secret.ok_or_else(|| Code::Unavailable.error(format!("Secret {name} doesn't exist")))?;
            Ok::<_, embank_api::Error>(secrets::text(&secret, key).to_owned())
        };
        let options = Options {
            token: Some(read(table.peers_secret_name(), PEER_TOKEN).await?),
            ca: Some(read(table.tls_secret_name(), CA_CERTIFICATE).await?.into()),
            patience: Duration::ZERO,
            ..Default::default()
        };
        Ok(Self { node: Node::new(&table.pod_url(pod), &options)?, table: table.name() })
    }

    pub async fn status(&self) -> Result<TableStatus> {
        self.promptly(self.node.status(&self.table)).await
    }

    pub async fn shard_count(&self) -> Result<ShardCount> {
        self.promptly(self.node.shard_count(&self.table)).await
    }

    /// Returns before the move begins.
    pub async fn set_shard_count(&self, shards: u32) -> Result<ShardCount> {
        self.promptly(self.node.set_shard_count(&self.table, shards)).await
    }

    /// Oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.promptly(self.node.checkpoints(&self.table)).await
    }

    /// Returns once its contents are fixed.
    pub async fn take_checkpoint(
        &self,
        request: &CheckpointRequest,
        retry_key: Option<&str>,
    ) -> Result<Checkpoint> {
        let guards = Guards { epoch: None, retry_key };
        self.promptly(self.node.create_checkpoint(&self.table, request, false, guards)).await
    }

    async fn promptly<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(TIMEOUT, call).await.or_code(Code::Unavailable, self.node.url())?
    }
}
