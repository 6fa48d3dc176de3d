//! The calls about a table's checkpoints.

use embank_api::checkpoint::{
    Checkpoint, CheckpointId, CheckpointList, CheckpointRequest, Restored, RowsQuery, Verified,
};
use embank_api::request::Import;
use embank_api::wire::{Matrix, tensors};
use embank_api::{Code, Result};
use reqwest::Method;

use crate::Node;
use crate::route::Guards;
use crate::table::new_retry_key;

impl Node {
    /// Oldest first.
    pub async fn checkpoints(&self, table: &str) -> Result<Vec<Checkpoint>> {
        let call = self.call(Method::GET, &["v1", "tables", table, "checkpoints"]);
        Ok(call.receive::<CheckpointList>().await?.checkpoints)
    }

    pub async fn create_checkpoint(
        &self,
        table: &str,
        request: &CheckpointRequest,
        wait: bool,
        guards: Guards<'_>,
    ) -> Result<Checkpoint> {
        let mut url = self.url_of(&["v1", "tables", table, "checkpoints"]);
        url.set_query(wait.then_some("wait=true"));
        let call = self.call_url(Method::POST, url).json(request).unhurried();
        call.epoch(guards.epoch).retry_key(guards.retry_key).receive().await
    }

    pub async fn delete_checkpoint(&self, table: &str, checkpoint: &str) -> Result<()> {
        self.call(Method::DELETE, &["v1", "tables", table, "checkpoints", checkpoint])
            .unhurried()
            .send()
            .await
            .map(drop)
    }

    /// Takes every shard back to a checkpoint, once however often the call is retried.
    pub async fn restore_checkpoint(&self, table: &str, checkpoint: &str) -> Result<Restored> {
        self.keyed_restore(table, checkpoint, Some(&new_retry_key()?)).await
    }

    /// A repeat of the last restore's `retry_key` changes nothing.
    pub async fn keyed_restore(
        &self,
        table: &str,
        checkpoint: &str,
        retry_key: Option<&str>,
    ) -> Result<Restored> {
        let call = self.call(Method::POST, &["v1", "tables", table, "checkpoints", checkpoint, "restore"]);
        call.retry_key(retry_key).unhurried().receive().await
    }

    /// Has the shards read back every copy of a checkpoint.
    pub async fn verify_checkpoint(&self, table: &str, checkpoint: &str) -> Result<Verified> {
        let call = self.call(Method::POST, &["v1", "tables", table, "checkpoints", checkpoint, "verify"]);
        call.unhurried().receive().await
    }

    pub async fn checkpoint_rows(
        &self,
        table: &str,
        id: &CheckpointId,
        query: &RowsQuery,
    ) -> Result<Import<'static>> {
        self.checkpoint_rows_of(table, None, id, query).await
    }

    /// Of every shard, or of one that this node runs, given with how many there are.
    pub async fn checkpoint_rows_of(
        &self,
        table: &str,
        shard: Option<(u32, u32)>,
        id: &CheckpointId,
        query: &RowsQuery,
    ) -> Result<Import<'static>> {
        let RowsQuery { after, limit, state } = query;
        let mut url = self.url_of(&["v1", "tables", table, "checkpoints", id.as_str(), "rows"]);
        let after = after.map(|id| format!("&after={id}")).unwrap_or_default();
        url.set_query(Some(&format!("limit={limit}&state={state}{after}")));
        // A shard may have to download its part first.
        let call = self.call_url(Method::GET, url).unhurried();
        let call = shard.into_iter().fold(call, |call, (shard, shards)| call.of_shard(shard, shards));
        let body = call.send().await?;
        let message = tensors::decode(body.as_ref())?;
        let owned = |matrix: Option<Matrix>| matrix.unwrap_or_default().numbers.into_owned().into();
        let ids = message.ids.ok_or_else(|| Code::Internal.error(format!("{} sent no ids", self.url())))?;
        Ok(Import {
            ids: ids.into_owned().into(),
            values: owned(message.values),
            state: owned(message.state),
        })
    }
}
