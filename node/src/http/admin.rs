//! The routes for status and checkpoints, and the one by which nodes direct each other.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use embank_api::checkpoint::{CheckpointList, CheckpointRequest, select};
use embank_api::status::TableList;
use embank_api::wire::json::decode_object;
use embank_api::{Code, Context};
use serde::Deserialize;

use super::{App, Reply, Target, epoch_header};

const MAX_BODY_BYTES: usize = 64 << 10;

pub(super) fn read_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/tables", get(tables))
        .route("/v1/tables/{table}", get(status))
        .route("/v1/tables/{table}/checkpoints", get(checkpoints))
        .route("/v1/tables/{table}/checkpoints/{checkpoint}", get(checkpoint))
}

/// A trainer takes its own checkpoints, so that needs no admin token.
pub(super) fn write_routes() -> Router<Arc<App>> {
    Router::new().route("/v1/tables/{table}/checkpoints", post(create_checkpoint))
}

pub(super) fn admin_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/tables/{table}/checkpoints/{checkpoint}", delete(delete_checkpoint))
        .route("/v1/tables/{table}/shards/{shard}", post(obey_peer))
}

async fn tables(State(app): State<Arc<App>>) -> Reply {
    let mut tables = Vec::new();
    for name in app.tables.keys() {
        tables.push(app.table(name)?.status().await?);
    }
    Ok(Json(TableList { tables }).into_response())
}

async fn status(target: Target) -> Reply {
    let status = target.table.status().await?;
    // Asking the shards may have brought a rollback to light.
    let epoch = target.table.admit(target.seen_epoch)?;
    Ok((epoch_header(epoch), Json(status)).into_response())
}

async fn checkpoints(target: Target) -> Reply {
    let checkpoints = target.table.checkpoints().await?;
    Ok((target.epoch_header(), Json(CheckpointList { checkpoints })).into_response())
}

async fn checkpoint(target: Target) -> Reply {
    let checkpoints = target.table.checkpoints().await?;
    Ok((target.epoch_header(), Json(select(&checkpoints, &target.item)?)).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Waiting {
    #[serde(default)]
    wait: bool,
}

async fn create_checkpoint(
    State(app): State<Arc<App>>,
    target: Target,
    query: Result<Query<Waiting>, QueryRejection>,
    body: Body,
) -> Reply {
    let wait = query.or_code(Code::InvalidRequest, "the query")?.wait;
    let body = app.budget.read(body, MAX_BODY_BYTES).await?.contents;
    let request = if body.is_empty() { CheckpointRequest::default() } else { decode_object(&body)? };
    let checkpoint = target.table.guarded_checkpoint(&request, wait, target.guards()).await?;
    let status = if wait { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok((status, target.epoch_header(), Json(checkpoint)).into_response())
}

async fn delete_checkpoint(target: Target) -> Reply {
    target.table.delete_checkpoint(&target.item).await?;
    Ok((StatusCode::NO_CONTENT, target.epoch_header(), ()).into_response())
}

async fn obey_peer(State(app): State<Arc<App>>, target: Target, body: Body) -> Reply {
    let shard = target.item.parse().or_code(Code::InvalidRequest, "the shard")?;
    let request = decode_object(&app.budget.read(body, MAX_BODY_BYTES).await?.contents)?;
    Ok(Json(target.table.obey(shard, &request).await?).into_response())
}
