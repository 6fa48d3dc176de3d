//! A table as a plain map, in double precision and with none of the engine's code.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use embank_api::request::{Bags, Import, Lookup, Missing, Pooling, Write};
use embank_api::spec::{Optimizer, OptimizerKind};

#[derive(Clone)]
pub struct Reference {
    dimension: usize,
    optimizer: Optimizer,
    initial: Arc<HashMap<i64, Vec<f32>>>,
    /// Weights, and a running sum for each.
    pub rows: HashMap<i64, (Vec<f64>, Vec<f64>)>,
}

/// Each id's row in the request, and its factor there.
fn terms(count: usize, bags: &Option<Bags>) -> Vec<(usize, f64)> {
    let Some(bags) = bags else { return (0..count).map(|position| (position, 1.0)).collect() };
    let ends = bags.offsets.iter().skip(1).copied().chain([count as i64]);
    let mut terms = Vec::new();
    for (bag, (&start, end)) in bags.offsets.iter().zip(ends).enumerate() {
        let divisor = if bags.pooling == Pooling::Mean { (end - start) as f64 } else { 1.0 };
        let weight = |position: i64| bags.weights.as_ref().map_or(1.0, |weights| weights[position as usize]);
        terms.extend((start..end).map(|position| (bag, f64::from(weight(position)) / divisor)));
    }
    terms
}

fn widen(numbers: &[f32]) -> Vec<f64> {
    numbers.iter().map(|&number| number.into()).collect()
}

impl Reference {
    /// `initial` has the rows that an empty table gives for `ids`.
    pub fn new(optimizer: Optimizer, ids: &[i64], initial: &[f32]) -> Self {
        let dimension = initial.len() / ids.len();
        let initial = ids.iter().copied().zip(initial.chunks(dimension).map(Vec::from)).collect();
        Self { dimension, optimizer, initial: Arc::new(initial), rows: HashMap::new() }
    }

    /// Gives each number with the error that float32 may give it, or `None` for a missing row.
    pub fn lookup(&self, lookup: &Lookup) -> Option<Vec<(f64, f64)>> {
        let mut out = vec![(0.0, 0.0); lookup.result_rows() * self.dimension];
        for (id, (row, factor)) in lookup.ids.iter().zip(terms(lookup.ids.len(), &lookup.bags)) {
            let addends = lookup.bags.as_ref().map_or(1, |bags| bags.range(row, lookup.ids.len()).len());
            let precision = 2e-5 + addends as f64 * f64::from(f32::EPSILON) / 4.0;
            let weights = match (self.rows.get(id), lookup.missing) {
                (Some((weights, _)), _) => weights.clone(),
                (None, Missing::Init) => widen(&self.initial[id]),
                (None, Missing::Zeros) => continue,
                (None, Missing::Error) => return None,
            };
            for ((sum, slack), weight) in out[row * self.dimension..].iter_mut().zip(weights) {
                *sum += factor * weight;
                *slack += precision * factor.abs() * (1.0 + weight.abs());
            }
        }
        Some(out)
    }

    pub fn write(&mut self, write: &Write) {
        let dimension = self.dimension;
        match write {
            Write::Put { ids, values } | Write::Import(Import { ids, values, .. }) => {
                let rows = values.chunks(dimension).map(|row| (widen(row), vec![0.0; dimension]));
                self.rows.extend(ids.iter().copied().zip(rows));
            }
            Write::Delete { ids } => ids.iter().for_each(|id| drop(self.rows.remove(id))),
            Write::Update(update) => {
                let mut sums = BTreeMap::new();
                for (&id, (row, factor)) in update.ids.iter().zip(terms(update.ids.len(), &update.bags)) {
                    let sum = sums.entry(id).or_insert_with(|| vec![0.0; dimension]);
                    for (sum, &gradient) in sum.iter_mut().zip(&update.gradients[row * dimension..]) {
                        *sum += factor * f64::from(gradient);
                    }
                }
                let rate = update.learning_rate.map_or(self.optimizer.learning_rate, f64::from);
                sums.into_iter().for_each(|(id, gradient)| self.step(id, &gradient, rate));
            }
        }
    }

    fn step(&mut self, id: i64, gradient: &[f64], rate: f64) {
        let fresh = || (widen(&self.initial[&id]), vec![0.0; gradient.len()]);
        let (weights, squares) = self.rows.entry(id).or_insert_with(fresh);
        let mean_square = gradient.iter().map(|g| g * g).sum::<f64>() / gradient.len() as f64;
        for ((weight, squares), g) in weights.iter_mut().zip(squares).zip(gradient) {
            *squares += if self.optimizer.kind == OptimizerKind::Adagrad { g * g } else { mean_square };
            let divisor = if self.optimizer.kind == OptimizerKind::Sgd {
                1.0
            } else {
                squares.sqrt() + self.optimizer.eps
            };
            *weight -= rate * g / divisor;
        }
    }

    #[track_caller]
    pub fn check(&self, lookup: &Lookup, answer: embank_api::Result<Vec<f32>>) {
        let Some(expected) = self.lookup(lookup) else {
            return assert_eq!(answer.unwrap_err().code, embank_api::Code::RowNotFound);
        };
        for (at, (found, (expected, slack))) in answer.unwrap().into_iter().zip(expected).enumerate() {
            let (row, column) = (at / self.dimension, at % self.dimension);
            assert!(
                (f64::from(found) - expected).abs() <= slack,
                "row {row}, column {column}: {found}, not {expected}"
            );
        }
    }
}
