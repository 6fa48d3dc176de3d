//! The calls about a table's checkpoints.

use embank_api::Result;
use embank_api::checkpoint::{Checkpoint, CheckpointList, CheckpointRequest};
use reqwest::Method;

use crate::Node;
use crate::route::Guards;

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
}
