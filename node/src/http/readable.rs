//! The table of a lookup or a prefetch, whether it is trained or follows another.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use embank_api::Result;
use embank_api::checkpoint::CheckpointId;
use embank_api::request::Lookup;
use embank_client::route::{self, Destination};

use super::serving::Serving;
use super::{App, Problem, Target};

pub(super) enum Readable {
    Training(Target),
    Serving(Serving),
}

impl FromRequestParts<Arc<App>> for Readable {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        match Option::<Serving>::from_request_parts(parts, app).await? {
            Some(serving) => Ok(Self::Serving(serving)),
            None => Target::from_request_parts(parts, app).await.map(Self::Training),
        }
    }
}

impl Readable {
    pub fn dimension(&self) -> usize {
        match self {
            Self::Training(target) => target.table.dimension(),
            Self::Serving(serving) => serving.dimension(),
        }
    }

    pub fn epoch(&self) -> u64 {
        match self {
            Self::Training(target) => target.epoch,
            Self::Serving(_) => crate::follow::EPOCH,
        }
    }

    /// How many the request is split among.
    pub fn shards(&self) -> Result<usize> {
        match self {
            Self::Training(target) => Ok(target.table.places(target.shard)?.len()),
            Self::Serving(serving) => Ok(serving.shards()),
        }
    }

    /// Whether one shard in this process answers it all. If so, the rows may be asked for in pieces.
    pub fn prepare_for_pieces(&mut self) -> bool {
        match self {
            Self::Training(target) => {
                matches!(target.table.places(target.shard), Ok([only]) if !only.is_remote())
            }
            Self::Serving(serving) => serving.stay_here(),
        }
    }

    /// Gives the version of a serving table.
    pub async fn lookup(&self, lookup: &Lookup<'_>, out: &mut [f32]) -> Result<Option<CheckpointId>> {
        match self {
            Self::Training(target) => {
                let places = target.table.places(target.shard)?;
                route::lookup(places, self.dimension(), lookup, target.seen_epoch, out).await.map(|()| None)
            }
            Self::Serving(serving) => serving.lookup(lookup, out).await.map(Some),
        }
    }

    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        match self {
            Self::Training(target) => {
                route::prefetch(target.table.places(target.shard)?, ids, target.seen_epoch).await
            }
            Self::Serving(serving) => serving.prefetch(ids).await,
        }
    }
}
