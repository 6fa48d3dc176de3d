//! The HTTP API.

mod access;
mod admin;
mod budget;
mod connections;
mod data;
mod listener;
mod metrics;
mod openapi;
mod pace;
mod readable;
mod reload;
mod serving;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, IntoResponseParts, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use embank_api::request::WriteKind;
use embank_api::wire::{EPOCH_HEADER, PROBLEM, RETRY_KEY_HEADER, SHARD_HEADER, SHARDS_HEADER};
use embank_api::{Code, Context, Error, Result, ensure};
use embank_client::route::Guards;
use serde_json::json;

pub use access::{Access, Tokens};
use access::{Role, require};
pub use budget::Budget;
pub use listener::{Listener, Tls};
pub use serving::Followers;

use crate::Table;
use crate::reshard::Member;

const MAX_RETRY_KEY_BYTES: usize = 256;

pub struct App {
    /// A table is listed from the start, before it is open.
    pub members: BTreeMap<String, Arc<Member>>,
    pub followers: Followers,
    access: Access,
    budget: Budget,
    requests: metrics::Requests,
}

impl App {
    pub fn new(
        members: BTreeMap<String, Arc<Member>>,
        followers: Followers,
        access: Access,
        budget: Budget,
    ) -> Self {
        Self { members, followers, access, budget, requests: Default::default() }
    }

    fn member(&self, name: &str) -> Result<&Arc<Member>> {
        if self.followers.has(name) {
            return Err(embank_client::replicas::read_only(name));
        }
        self.members.get(name).ok_or_else(|| Code::NotFound.error(format!("there is no table {name:?}")))
    }

    fn table(&self, name: &str) -> Result<Arc<Table>> {
        self.member(name)?.table()
    }
}

fn probes() -> Router<Arc<App>> {
    Router::new().route("/healthz", get(async || Json(json!({"status": "ok"})))).route("/readyz", get(ready))
}

/// For a connection past the limit, which gets one answer.
fn crowded_router(app: Arc<App>) -> Router {
    let close = async |response: Response| ([(header::CONNECTION, "close")], response);
    probes()
        .fallback(async || Problem(Code::Busy.error("this node has too many connections")))
        .layer(axum::middleware::map_response(close))
        .with_state(app)
}

fn router(app: Arc<App>) -> Router {
    let needs = |role| axum::middleware::from_fn_with_state((app.clone(), role), require);
    let write = |kind| post(move |state, target, request| data::write(kind, state, target, request));
    let read_routes = Router::new()
        .route("/metrics", get(metrics::serve))
        .route("/v1/tables/{table}/lookup", post(data::lookup))
        .route("/v1/tables/{table}/prefetch", post(data::prefetch))
        .merge(serving::read_routes())
        .merge(admin::read_routes());
    let write_routes = Router::new()
        .route("/v1/tables/{table}/put", write(WriteKind::Put))
        .route("/v1/tables/{table}/import", write(WriteKind::Import))
        .route("/v1/tables/{table}/update", write(WriteKind::Update))
        .route("/v1/tables/{table}/delete", write(WriteKind::Delete))
        .merge(admin::write_routes());
    probes()
        .route("/openapi.json", get(openapi::serve))
        .merge(read_routes.route_layer(needs(Role::Read)))
        .merge(write_routes.route_layer(needs(Role::Write)))
        .merge(admin::admin_routes().route_layer(needs(Role::Admin)))
        .fallback(async || Problem(Code::NotFound.error("there is no such route")))
        .method_not_allowed_fallback(async || {
            Problem(Code::MethodNotAllowed.error("this route takes another method"))
        })
        .layer(axum::middleware::from_fn_with_state(app.clone(), metrics::observe))
        .with_state(app)
}

async fn ready(State(app): State<Arc<App>>) -> Reply {
    // This route takes no token, so it names no table.
    let is_ready =
        app.members.keys().all(|name| app.table(name).is_ok_and(|table| table.check_sound().is_ok()));
    (is_ready && app.followers.iter().all(|follower| follower.is_ready()))
        .then(|| Json(json!({"status": "ok"})).into_response())
        .ok_or(Problem(Code::Unavailable.error("not ready")))
}

type Reply = Result<Response, Problem>;

/// An error as RFC 9457 has it, with our `code`.
struct Problem(Error);

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Error { code, message } = self.0;
        let status = StatusCode::from_u16(code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{message}");
        }
        let body = json!({"title": status.canonical_reason(), "status": status.as_u16(), "code": code, "detail": message});
        let advice = match code {
            Code::Unauthorized => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => code.is_retryable().then_some([(header::RETRY_AFTER, "1")]),
        };
        (status, [(header::CONTENT_TYPE, PROBLEM)], advice, body.to_string()).into_response()
    }
}

/// The table that a request is for, and what its path and headers say about it.
struct Target {
    table: Arc<Table>,
    /// The path's parameter after the table's name.
    item: String,
    shard: Option<u32>,
    seen_epoch: Option<u64>,
    epoch: u64,
    retry_key: Option<String>,
}

impl Target {
    fn guards(&self) -> Guards<'_> {
        Guards { epoch: self.seen_epoch, retry_key: self.retry_key.as_deref() }
    }

    fn epoch_header(&self) -> impl IntoResponseParts + use<> {
        epoch_header(self.epoch)
    }
}

fn epoch_header(epoch: u64) -> [(HeaderName, HeaderValue); 1] {
    [(HeaderName::from_static(EPOCH_HEADER), epoch.into())]
}

fn parse_header<T: std::str::FromStr<Err: std::error::Error>>(
    parts: &Parts,
    name: &str,
) -> Result<Option<T>> {
    let Some(value) = parts.headers.get(name) else { return Ok(None) };
    let text = value.to_str().or_code(Code::InvalidRequest, format_args!("the header {name}"))?;
    text.parse().map(Some).or_code(Code::InvalidRequest, format_args!("the header {name}"))
}

impl FromRequestParts<Arc<App>> for Target {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        let path =
            RawPathParams::from_request_parts(parts, app).await.or_code(Code::InvalidRequest, "the path")?;
        let mut path = path.iter().map(|(_, value)| value);
        let table = app.table(path.next().unwrap_or_default())?;
        let seen_epoch = parse_header(parts, EPOCH_HEADER)?;
        let (item, shard) = (path.next().unwrap_or_default().to_owned(), parse_header(parts, SHARD_HEADER)?);
        let (has, assumed) = (table.spec().shards, parse_header::<u32>(parts, SHARDS_HEADER)?);
        if let Some(assumed) = assumed.filter(|&assumed| assumed != has) {
            return Err(Code::WrongShard.error(format!("the table has {has} shards, not {assumed}")).into());
        }
        // A client's first epoch must be the whole table's. Peers and routing clients aren't told theirs here.
        if seen_epoch.is_none() && shard.is_none() && item.is_empty() {
            table.meet_peers().await;
        }
        Ok(Self {
            item,
            shard,
            retry_key: retry_key(parts)?,
            epoch: table.admit(seen_epoch)?,
            seen_epoch,
            table,
        })
    }
}

fn retry_key(parts: &Parts) -> Result<Option<String>> {
    let key: Option<String> = parse_header(parts, RETRY_KEY_HEADER)?;
    let fits = key.as_ref().is_none_or(|key| (1..=MAX_RETRY_KEY_BYTES).contains(&key.len()));
    ensure!(fits, InvalidRequest, "an idempotency key has 1 to {MAX_RETRY_KEY_BYTES} characters");
    Ok(key)
}
