//! Lookups and writes, whichever way they arrived. Their arrays are borrowed where possible.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::{Code, Context, Result, ensure};

/// The most ids, and the most bags, in one request.
pub const MAX_IDS: usize = 1 << 26;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Pooling {
    #[default]
    Sum,
    /// The (weighted) sum, divided by the number of ids in the bag.
    Mean,
}

/// What a lookup gives for an id that has no row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Missing {
    #[default]
    Init,
    Zeros,
    Error,
}

/// Reads the name of a [`Pooling`] or [`Missing`].
pub fn parse_choice<'de, T: Deserialize<'de>>(field: &str, name: &'de str) -> Result<T> {
    let parsed: Result<T, serde::de::value::Error> = T::deserialize(name.into_deserializer());
    parsed.or_code(Code::InvalidRequest, field)
}

/// Groups consecutive ids into bags.
#[derive(Clone, Debug, PartialEq)]
pub struct Bags<'a> {
    /// Where each bag starts. The last one runs to the end of the ids.
    pub offsets: Cow<'a, [i64]>,
    pub pooling: Pooling,
    /// One factor for each id.
    pub weights: Option<Cow<'a, [f32]>>,
}

impl Bags<'_> {
    /// The positions of the ids in `bag`, in a request of `id_count` ids.
    #[inline]
    pub fn range(&self, bag: usize, id_count: usize) -> Range<usize> {
        self.offsets[bag] as usize..self.offsets.get(bag + 1).map_or(id_count, |&end| end as usize)
    }

    pub fn ranges(&self, id_count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.offsets.len()).map(move |bag| self.range(bag, id_count))
    }

    #[inline]
    pub fn weight(&self, position: usize) -> f32 {
        self.weights.as_ref().map_or(1.0, |weights| weights[position])
    }

    /// How much of its bag's gradient the id at `position` receives.
    #[inline]
    pub fn share(&self, position: usize, bag_len: usize) -> f32 {
        match self.pooling {
            Pooling::Sum => self.weight(position),
            Pooling::Mean => self.weight(position) / bag_len as f32,
        }
    }

    /// Turns the bags' sums into their pooled values.
    pub fn finish(&self, id_count: usize, dimension: usize, sums: &mut [f32]) {
        if self.pooling == Pooling::Mean {
            for (range, sum) in self.ranges(id_count).zip(sums.chunks_exact_mut(dimension)) {
                let len = range.len().max(1) as f32;
                sum.iter_mut().for_each(|value| *value /= len);
            }
        }
    }

    fn validate(&self, id_count: usize) -> Result<()> {
        let offsets = &self.offsets[..];
        ensure!(offsets.len() <= MAX_IDS, TooLarge, "a request may hold at most {MAX_IDS} bags");
        ensure!(
            offsets.first().map_or(id_count == 0, |&first| first == 0),
            InvalidRequest,
            "offsets must start at 0"
        );
        if let Some(before) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
            return Err(
                Code::InvalidRequest.error(format!("offsets[{}] is below the one before", before + 1))
            );
        }
        let last = offsets.last().map_or(0, |&last| last as usize);
        ensure!(last <= id_count, InvalidRequest, "the last offset is {last}, but there are {id_count} ids");
        let Some(weights) = &self.weights else { return Ok(()) };
        let count = weights.len();
        ensure!(count == id_count, InvalidRequest, "there are {count} weights for {id_count} ids");
        validate_finite("weights", weights, None)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lookup<'a> {
    pub ids: Cow<'a, [i64]>,
    pub bags: Option<Bags<'a>>,
    pub missing: Missing,
}

impl<'a> Lookup<'a> {
    /// One row for each id.
    pub fn of(ids: &'a [i64]) -> Self {
        Self { ids: ids.into(), ..Self::default() }
    }

    /// How many rows the answer has.
    pub fn result_rows(&self) -> usize {
        row_count(&self.ids, &self.bags)
    }

    pub fn validate(&self) -> Result<()> {
        validate_ids(&self.ids, &self.bags)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update<'a> {
    pub ids: Cow<'a, [i64]>,
    /// One row for each id, or for each bag.
    pub gradients: Cow<'a, [f32]>,
    pub bags: Option<Bags<'a>>,
    pub learning_rate: Option<f32>,
    /// The trainer's step, for optimisers that count steps.
    pub step: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Write<'a> {
    Put { ids: Cow<'a, [i64]>, values: Cow<'a, [f32]> },
    Update(Update<'a>),
    Delete { ids: Cow<'a, [i64]> },
    Import(Import<'a>),
}

/// A put of many rows that goes past the caches, straight to the store.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Import<'a> {
    pub ids: Cow<'a, [i64]>,
    pub values: Cow<'a, [f32]>,
    /// The optimiser's state for each id. Empty means that it starts afresh.
    pub state: Cow<'a, [f32]>,
}

impl Import<'_> {
    /// The numbers of state that each id has.
    pub fn state_len(&self) -> usize {
        self.state.len() / self.ids.len().max(1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum WriteKind {
    Put,
    Update,
    Delete,
    Import,
}

impl Write<'_> {
    pub fn kind(&self) -> WriteKind {
        match self {
            Self::Put { .. } => WriteKind::Put,
            Self::Update(_) => WriteKind::Update,
            Self::Delete { .. } => WriteKind::Delete,
            Self::Import(_) => WriteKind::Import,
        }
    }

    pub fn ids(&self) -> &[i64] {
        match self {
            Self::Put { ids, .. } | Self::Update(Update { ids, .. }) | Self::Delete { ids } => ids,
            Self::Import(import) => &import.ids,
        }
    }

    /// A copy that borrows nothing.
    pub fn to_static(&self) -> Write<'static> {
        let ids = self.ids().to_vec().into();
        match self {
            Self::Put { values, .. } => Write::Put { ids, values: values.to_vec().into() },
            Self::Delete { .. } => Write::Delete { ids },
            Self::Import(Import { values, state, .. }) => {
                Write::Import(Import { ids, values: values.to_vec().into(), state: state.to_vec().into() })
            }
            Self::Update(update) => Write::Update(Update {
                ids,
                gradients: update.gradients.to_vec().into(),
                bags: update.bags.as_ref().map(|bags| Bags {
                    offsets: bags.offsets.to_vec().into(),
                    pooling: bags.pooling,
                    weights: bags.weights.as_ref().map(|weights| weights.to_vec().into()),
                }),
                learning_rate: update.learning_rate,
                step: update.step,
            }),
        }
    }

    pub fn validate(&self, dimension: usize) -> Result<()> {
        match self {
            Self::Put { ids, values } => validate_rows("values", values, dimension, ids, &None),
            Self::Update(Update { ids, gradients, bags, learning_rate, .. }) => {
                let usable = learning_rate.is_none_or(|rate| rate.is_finite() && rate >= 0.0);
                ensure!(usable, InvalidRequest, "learningRate must be finite and not negative");
                validate_rows("gradients", gradients, dimension, ids, bags)
            }
            Self::Delete { ids } => validate_ids(ids, &None),
            Self::Import(import @ Import { ids, values, state }) => {
                validate_rows("values", values, dimension, ids, &None)?;
                validate_rows("state", state, import.state_len(), ids, &None)
            }
        }
    }
}

fn row_count(ids: &[i64], bags: &Option<Bags>) -> usize {
    bags.as_ref().map_or(ids.len(), |bags| bags.offsets.len())
}

fn validate_ids(ids: &[i64], bags: &Option<Bags>) -> Result<()> {
    ensure!(ids.len() <= MAX_IDS, TooLarge, "a request may hold at most {MAX_IDS} ids");
    bags.as_ref().map_or(Ok(()), |bags| bags.validate(ids.len()))
}

fn validate_rows(
    field: &str,
    rows: &[f32],
    dimension: usize,
    ids: &[i64],
    bags: &Option<Bags>,
) -> Result<()> {
    validate_ids(ids, bags)?;
    let (expected, unit) = (row_count(ids, bags), if bags.is_some() { "bags" } else { "ids" });
    let found = rows.len() as f64 / dimension as f64;
    ensure!(
        rows.len() == expected * dimension,
        InvalidRequest,
        "{field} has {found} rows for {expected} {unit}"
    );
    validate_finite(field, rows, Some(dimension))
}

fn validate_finite(field: &str, numbers: &[f32], width: Option<usize>) -> Result<()> {
    // Without an early exit the scan is vectorised.
    if numbers.iter().fold(true, |all, number| all & number.is_finite()) {
        return Ok(());
    }
    let at = numbers.iter().take_while(|number| number.is_finite()).count();
    let place = width.map_or(format!("[{at}]"), |width| format!("[{}][{}]", at / width, at % width));
    Err(Code::InvalidRequest.error(format!("{field}{place} is not a finite float32")))
}

macro_rules! display_as_serialized {
    ($($choice:ty),+) => {$(
        impl fmt::Display for $choice {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.serialize(f)
            }
        }
    )+};
}
display_as_serialized!(Pooling, Missing, WriteKind, crate::checkpoint::CheckpointState);
