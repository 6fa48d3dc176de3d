//! Asks a running table for its checkpoints.

use std::time::Duration;

use embank_api::checkpoint::Checkpoint;
use embank_api::{Code, Context, Result};
use embank_client::{Node, Options};
use k8s_openapi::api::core::v1::Secret;

use crate::objects::secrets::{self, CA_CERTIFICATE, READ_TOKEN};
use crate::table::Table;

/// Other tables wait for this reconcile's turn to end.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A failure is only logged: a table that the operator can't reach may serve its clients well.
pub async fn list(table: &Table, auth: &Secret) -> Option<Vec<Checkpoint>> {
    let listed = ask(table, auth).await;
    listed
        .inspect_err(|error| tracing::warn!(table = %table.identity, "can't list checkpoints: {error}"))
        .ok()
}

async fn ask(table: &Table, auth: &Secret) -> Result<Vec<Checkpoint>> {
    let options = Options {
        token: secrets::text(auth, READ_TOKEN).map(Into::into),
        ca: secrets::text(auth, CA_CERTIFICATE).map(Into::into),
        patience: Duration::ZERO,
        ..Default::default()
    };
    let node = Node::new(&table.shard_url(0), &options)?;
    let reply = tokio::time::timeout(TIMEOUT, node.checkpoints(&table.identity.name)).await;
    reply.or_code(Code::Unavailable, node.url())?
}
