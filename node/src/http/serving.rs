//! Serving tables on HTTP. `App::table` refuses their names, so routes that aren't met here are read-only.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use axum::extract::{FromRequestParts, OptionalFromRequestParts, RawPathParams, State};
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use embank_api::checkpoint::CheckpointId;
use embank_api::request::Lookup;
use embank_api::wire::{SHARD_HEADER, VERSION_HEADER};
use embank_api::{Code, Context, Result, ensure};

use super::{App, Problem, Reply, epoch_header, parse_header};
use crate::follow::{EPOCH, Loaded};
use crate::{Follower, TableConfig};

#[derive(Default)]
pub struct Followers(BTreeMap<String, Arc<Follower>>);

impl Followers {
    /// Takes the tables with `spec.follow` out of `configs`.
    pub fn start(configs: &mut Vec<TableConfig>, pin_file: Option<&Path>) -> Result<Self> {
        let configs = Vec::from_iter(configs.extract_if(.., |config| config.table.spec.follow.is_some()));
        let count = configs.len();
        ensure!(
            pin_file.is_none() || count == 1,
            InvalidConfig,
            "--pin-file needs one table with spec.follow, but there are {count}"
        );
        let start = |config: TableConfig| {
            let name = config.table.identity.name.clone();
            let follower = Follower::start(config, pin_file.map(Path::to_path_buf));
            Ok((
                name.clone(),
                Arc::new(follower.map_err(|error| error.within(format_args!("table {name}")))?),
            ))
        };
        configs.into_iter().map(start).collect::<Result<_>>().map(Self)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Follower>> {
        self.0.values()
    }
}

/// A request to a serving table, and what its headers ask for.
pub(super) struct Serving {
    follower: Arc<Follower>,
    shard: Option<u32>,
    version: Option<CheckpointId>,
    /// Set once the request is known to need no other shard.
    here: Option<Arc<Loaded>>,
}

impl OptionalFromRequestParts<Arc<App>> for Serving {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Option<Self>, Problem> {
        if app.followers.0.is_empty() {
            return Ok(None);
        }
        let path =
            RawPathParams::from_request_parts(parts, app).await.or_code(Code::InvalidRequest, "the path")?;
        let name = path.iter().next().map(|(_, name)| name).unwrap_or_default();
        let Some(follower) = app.followers.0.get(name).cloned() else { return Ok(None) };
        let version =
            parse_header::<String>(parts, VERSION_HEADER)?.map(CheckpointId::try_from).transpose()?;
        let shard = parse_header(parts, SHARD_HEADER)?;
        shard.iter().try_for_each(|&shard| follower.check_runs(shard))?;
        Ok(Some(Self { follower, shard, version, here: None }))
    }
}

impl Serving {
    pub fn dimension(&self) -> usize {
        self.follower.dimension()
    }

    /// How many the request is split among.
    pub fn shards(&self) -> usize {
        if self.shard.is_some() { 1 } else { self.follower.spec().shards as usize }
    }

    /// Fixes the version of every later lookup, if this node can answer them alone.
    pub fn stay_here(&mut self) -> bool {
        self.here = (self.shards() == 1).then(|| self.follower.loaded(self.version.as_ref()).ok()).flatten();
        self.here.is_some()
    }

    pub async fn lookup(&self, lookup: &Lookup<'_>, out: &mut [f32]) -> Result<CheckpointId> {
        let loaded = match (&self.here, self.shard) {
            (Some(loaded), _) => loaded.clone(),
            (None, Some(_)) => self.follower.loaded(self.version.as_ref())?,
            (None, None) => return self.follower.lookup_into(lookup, self.version.as_ref(), out).await,
        };
        loaded.lookup(self.shard.unwrap_or(0), lookup, out).map(|()| loaded.id().clone())
    }

    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        match self.shard {
            Some(shard) => self.follower.loaded(None)?.shard(shard).prefetch(ids),
            None => self.follower.prefetch(ids).await,
        }
    }

    pub async fn status(&self) -> Reply {
        Ok((epoch_header(EPOCH), Json(self.follower.status().await)).into_response())
    }
}

/// What replicas ask each other. The status shows as much, so the read token will do.
pub(super) fn read_routes() -> Router<Arc<App>> {
    Router::new().route("/v1/tables/{table}/shards/{shard}/versions", get(versions))
}

async fn versions(State(app): State<Arc<App>>, path: RawPathParams) -> Reply {
    let mut path = path.iter().map(|(_, value)| value);
    let (name, shard) = (path.next().unwrap_or_default(), path.next().unwrap_or_default());
    let unknown = || Code::NotFound.error(format!("there is no table {name:?} with spec.follow"));
    let follower = app.followers.0.get(name).ok_or_else(unknown)?;
    follower.check_runs(shard.parse().or_code(Code::InvalidRequest, "the shard")?)?;
    Ok(Json(follower.report()).into_response())
}
