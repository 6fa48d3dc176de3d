//! The bodies of the data routes, in JSON and in safetensors.

pub mod json;
pub mod tensors;

use std::borrow::Cow;

use serde::Deserialize;

use crate::request::{Bags, Import, Lookup, Missing, Pooling, Update, Write, WriteKind};
use crate::{Code, Result, ensure};

pub const JSON: &str = "application/json";
pub const SAFETENSORS: &str = "application/x-safetensors";
pub const PROBLEM: &str = "application/problem+json";
pub const EPOCH_HEADER: &str = "embank-epoch";
pub const SHARD_HEADER: &str = "embank-shard";
pub const SHARDS_HEADER: &str = "embank-shards";
pub const VERSION_HEADER: &str = "embank-version";
pub const RETRY_KEY_HEADER: &str = "idempotency-key";
/// The limit on a request's body, and on a reply's.
pub const MAX_BODY_BYTES: usize = 256 << 20;

/// Rows of equal width, one after another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matrix<'a> {
    pub numbers: Cow<'a, [f32]>,
    pub rows: usize,
}

impl<'a> Matrix<'a> {
    fn of_width(self, field: &str, dimension: usize) -> Result<Cow<'a, [f32]>> {
        ensure!(
            self.numbers.len() == self.rows.saturating_mul(dimension),
            InvalidRequest,
            "{field} has rows of {} numbers, but the table's dimension is {dimension}",
            self.numbers.len() / self.rows.max(1)
        );
        Ok(self.numbers)
    }
}

/// Every field that a body can have. Each operation takes some and refuses the rest.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Message<'a> {
    #[serde(deserialize_with = "json::ids")]
    pub ids: Option<Cow<'a, [i64]>>,
    pub offsets: Option<Cow<'a, [i64]>>,
    pub weights: Option<Cow<'a, [f32]>>,
    pub values: Option<Matrix<'a>>,
    pub gradients: Option<Matrix<'a>>,
    pub state: Option<Matrix<'a>>,
    pub pooling: Option<Pooling>,
    pub missing: Option<Missing>,
    pub learning_rate: Option<f32>,
    pub step: Option<u64>,
}

impl<'a> Message<'a> {
    pub fn into_lookup(mut self) -> Result<Lookup<'a>> {
        let ids = required("ids", &mut self.ids)?;
        let lookup =
            Lookup { ids, bags: self.take_bags()?, missing: self.missing.take().unwrap_or_default() };
        self.refuse_the_rest("lookup")?;
        Ok(lookup)
    }

    pub fn into_prefetch(mut self) -> Result<Cow<'a, [i64]>> {
        let ids = required("ids", &mut self.ids)?;
        self.refuse_the_rest("prefetch")?;
        Ok(ids)
    }

    pub fn into_write(mut self, kind: WriteKind, dimension: usize) -> Result<Write<'a>> {
        let ids = required("ids", &mut self.ids)?;
        let write = match kind {
            WriteKind::Put => Write::Put {
                ids,
                values: required("values", &mut self.values)?.of_width("values", dimension)?,
            },
            WriteKind::Delete => Write::Delete { ids },
            WriteKind::Import => {
                let values = required("values", &mut self.values)?.of_width("values", dimension)?;
                let count = ids.len();
                let Matrix { numbers: state, rows } =
                    self.state.take().unwrap_or(Matrix { rows: count, ..Matrix::default() });
                ensure!(rows == count, InvalidRequest, "state has {rows} rows for {count} ids");
                Write::Import(Import { ids, values, state })
            }
            WriteKind::Update => Write::Update(Update {
                ids,
                gradients: required("gradients", &mut self.gradients)?.of_width("gradients", dimension)?,
                bags: self.take_bags()?,
                learning_rate: self.learning_rate.take(),
                step: self.step.take(),
            }),
        };
        self.refuse_the_rest(&kind.to_string())?;
        Ok(write)
    }

    pub fn of_ids(ids: &'a [i64]) -> Self {
        Self { ids: Some(ids.into()), ..Self::default() }
    }

    pub fn of_lookup(lookup: &'a Lookup) -> Self {
        Self { missing: Some(lookup.missing), ..Self::of_bags(&lookup.ids, &lookup.bags) }
    }

    pub fn of_write(write: &'a Write, dimension: usize) -> Self {
        let matrix =
            |numbers: &'a [f32]| Some(Matrix { numbers: numbers.into(), rows: numbers.len() / dimension });
        match write {
            Write::Put { ids, values } => Self { values: matrix(values), ..Self::of_ids(ids) },
            Write::Delete { ids } => Self::of_ids(ids),
            Write::Import(Import { ids, values, state }) => Self {
                values: matrix(values),
                state: (!state.is_empty()).then(|| Matrix { numbers: state[..].into(), rows: ids.len() }),
                ..Self::of_ids(ids)
            },
            Write::Update(update) => Self {
                gradients: matrix(&update.gradients),
                learning_rate: update.learning_rate,
                step: update.step,
                ..Self::of_bags(&update.ids, &update.bags)
            },
        }
    }

    fn of_bags(ids: &'a [i64], bags: &'a Option<Bags>) -> Self {
        let Some(bags) = bags else { return Self::of_ids(ids) };
        Self {
            offsets: Some(bags.offsets[..].into()),
            pooling: Some(bags.pooling),
            weights: bags.weights.as_deref().map(Cow::from),
            ..Self::of_ids(ids)
        }
    }

    fn take_bags(&mut self) -> Result<Option<Bags<'a>>> {
        let (pooling, weights) = (self.pooling.take(), self.weights.take());
        let Some(offsets) = self.offsets.take() else {
            ensure!(
                pooling.is_none() && weights.is_none(),
                InvalidRequest,
                "pooling and weights need offsets"
            );
            return Ok(None);
        };
        Ok(Some(Bags { offsets, pooling: pooling.unwrap_or_default(), weights }))
    }

    fn refuse_the_rest(self, operation: &str) -> Result<()> {
        let Self {
            ids: _,
            offsets,
            weights,
            values,
            gradients,
            state,
            pooling,
            missing,
            learning_rate,
            step,
        } = self;
        for (field, present) in [
            ("offsets", offsets.is_some()),
            ("weights", weights.is_some()),
            ("values", values.is_some()),
            ("gradients", gradients.is_some()),
            ("state", state.is_some()),
            ("pooling", pooling.is_some()),
            ("missing", missing.is_some()),
            ("learningRate", learning_rate.is_some()),
            ("step", step.is_some()),
        ] {
            ensure!(!present, InvalidRequest, "{operation} doesn't take {field}");
        }
        Ok(())
    }
}

fn required<T>(field: &str, value: &mut Option<T>) -> Result<T> {
    value.take().ok_or_else(|| Code::InvalidRequest.error(format!("{field} is required")))
}
