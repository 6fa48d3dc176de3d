//! The routes for status, checkpoints and the number of shards, and those by which nodes direct each other.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use embank_api::checkpoint::{CheckpointList, CheckpointRequest, RowsQuery, select};
use embank_api::request::Write;
use embank_api::status::TableList;
use embank_api::wire::json::decode_object;
use embank_api::wire::{Message, SAFETENSORS, tensors};
use embank_api::{Code, Context, Result};
use serde::Deserialize;

use super::readable::Readable;
use super::{App, Reply, Target, epoch_header};
use crate::reshard::Member;

const MAX_BODY_BYTES: usize = 64 << 10;
/// An order may list every checkpoint that stays.
const MAX_ORDER_BYTES: usize = 16 << 20;

pub(super) fn read_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/tables", get(tables))
        .route("/v1/tables/{table}", get(status))
        .route("/v1/tables/{table}/shards", get(shard_count))
        .route("/v1/tables/{table}/checkpoints", get(checkpoints))
        .route("/v1/tables/{table}/checkpoints/{checkpoint}", get(checkpoint))
        .route("/v1/tables/{table}/checkpoints/{checkpoint}/rows", get(checkpoint_rows))
}

/// A trainer takes its own checkpoints, so that needs no admin token.
pub(super) fn write_routes() -> Router<Arc<App>> {
    Router::new().route("/v1/tables/{table}/checkpoints", post(create_checkpoint))
}

pub(super) fn admin_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/tables/{table}/checkpoints/{checkpoint}", delete(delete_checkpoint))
        .route("/v1/tables/{table}/checkpoints/{checkpoint}/restore", post(restore))
        .route("/v1/tables/{table}/checkpoints/{checkpoint}/verify", post(verify))
        .route("/v1/tables/{table}/shards", put(reshard))
        .route("/v1/tables/{table}/moves", post(take_step))
        .route("/v1/tables/{table}/shards/{shard}", post(obey_peer))
}

async fn tables(State(app): State<Arc<App>>) -> Reply {
    let mut tables = Vec::new();
    for member in app.members.values() {
        tables.push(member.status().await?);
    }
    for follower in app.followers.iter() {
        tables.push(follower.status().await);
    }
    Ok(Json(TableList { tables }).into_response())
}

async fn status(State(app): State<Arc<App>>, table: Readable) -> Reply {
    let target = match table {
        Readable::Training(target) => target,
        Readable::Serving(serving) => return serving.status().await,
    };
    let status = app.member(target.table.name())?.status().await?;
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

async fn restore(target: Target) -> Reply {
    let restored = target.table.guarded_restore(&target.item, target.retry_key.as_deref()).await?;
    Ok((epoch_header(restored.epoch), Json(restored)).into_response())
}

async fn verify(target: Target) -> Reply {
    Ok((target.epoch_header(), Json(target.table.verify_checkpoint(&target.item).await?)).into_response())
}

async fn checkpoint_rows(
    State(app): State<Arc<App>>,
    target: Target,
    query: Result<Query<RowsQuery>, QueryRejection>,
) -> Reply {
    let (Query(query), layout) =
        (query.or_code(Code::InvalidRequest, "the query")?, target.table.spec().layout());
    let dimension = layout.dimension as usize;
    // Once for the rows, and once for their encoding.
    let mut reply = app.budget.count(2 * query.most_bytes(&layout)?, Vec::new)?;
    let rows = Write::Import(target.table.checkpoint_rows(&target.item, target.shard, &query).await?);
    reply.contents = tensors::encode(&Message::of_write(&rows, dimension), dimension).to_vec();
    Ok((target.epoch_header(), [(header::CONTENT_TYPE, SAFETENSORS)], Body::from(reply)).into_response())
}

async fn obey_peer(State(app): State<Arc<App>>, target: Target, body: Body) -> Reply {
    let shard = target.item.parse().or_code(Code::InvalidRequest, "the shard")?;
    let request = decode_object(&app.budget.read(body, MAX_ORDER_BYTES).await?.contents)?;
    Ok(Json(app.member(target.table.name())?.obey(shard, &request).await?).into_response())
}

/// These routes work while the table's shards are being opened.
type TableName = Result<Path<String>, PathRejection>;

fn member(app: &App, name: TableName) -> Result<&Arc<Member>> {
    app.member(&name.or_code(Code::InvalidRequest, "the path")?)
}

async fn shard_count(State(app): State<Arc<App>>, name: TableName) -> Reply {
    Ok(Json(member(&app, name)?.shard_count().await?).into_response())
}

async fn reshard(State(app): State<Arc<App>>, name: TableName, body: Body) -> Reply {
    let request = decode_object(&app.budget.read(body, MAX_BODY_BYTES).await?.contents)?;
    Ok(Json(member(&app, name)?.reshard(request).await?).into_response())
}

async fn take_step(State(app): State<Arc<App>>, name: TableName, body: Body) -> Reply {
    let request = decode_object(&app.budget.read(body, MAX_BODY_BYTES).await?.contents)?;
    Ok(Json(member(&app, name)?.take_step(request).await?).into_response())
}
