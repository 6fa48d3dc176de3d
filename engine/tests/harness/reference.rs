//! A table as a plain map, in double precision and with none of the engine's code.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use embank_api::request::{Bags, Import, Lookup, Missing, Pooling, Write};
use embank_api::spec::{Dtype, Optimizer, OptimizerKind, TableSpec};

#[derive(Clone)]
pub struct Reference {
    dimension: usize,
    dtype: Dtype,
    optimizer: Optimizer,
    initial: Arc<HashMap<i64, Vec<f32>>>,
    /// Weights, and the optimiser's state.
    pub rows: HashMap<i64, (Vec<f64>, Vec<f64>)>,
    expire_after: u64,
    /// Seconds of running, and how many had passed at each id's last write.
    now: u64,
    written: HashMap<i64, u64>,
    min_updates: u32,
    /// The updates of ids that have no row.
    pub counts: HashMap<i64, u32>,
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
    pub fn new(spec: &TableSpec, ids: &[i64], initial: &[f32]) -> Self {
        let dimension = initial.len() / ids.len();
        let initial = ids.iter().copied().zip(initial.chunks(dimension).map(Vec::from)).collect();
        Self {
            dimension,
            dtype: spec.dtype,
            optimizer: spec.optimizer,
            initial: Arc::new(initial),
            rows: HashMap::new(),
            expire_after: spec.expire_after.map_or(u64::MAX, |period| period.seconds.into()),
            now: 0,
            written: HashMap::new(),
            min_updates: spec.admission.map_or(1, |admission| admission.min_updates),
            counts: HashMap::new(),
        }
    }

    pub fn wait(&mut self, seconds: u64) {
        self.now += seconds;
        self.rows.retain(|id, _| self.now - self.written[id] <= self.expire_after);
    }

    fn admits(&mut self, id: i64) -> bool {
        if self.rows.contains_key(&id) {
            return true;
        }
        let count = self.counts.entry(id).or_default();
        *count = (*count + 1) % self.min_updates;
        *count == 0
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
        self.written.extend(write.ids().iter().map(|&id| (id, self.now)));
        match write {
            Write::Put { ids, values } | Write::Import(Import { ids, values, .. }) => {
                let len = self.optimizer.kind.state_len(dimension);
                let given = if let Write::Import(import) = write { &import.state[..] } else { &[] };
                for (at, (&id, row)) in ids.iter().zip(values.chunks(dimension)).enumerate() {
                    let state = given.get(at * len..(at + 1) * len).map_or(vec![0.0; len], widen);
                    self.rows.insert(id, (widen(row), state));
                }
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
                sums.retain(|&id, _| self.admits(id));
                sums.into_iter().for_each(|(id, gradient)| self.step(id, &gradient, rate, update.step));
            }
        }
    }

    /// As the papers and PyTorch's documentation have it.
    fn step(&mut self, id: i64, gradient: &[f64], rate: f64, step: Option<u64>) {
        let (optimizer, len) = (self.optimizer, self.dimension);
        let fresh = || (widen(&self.initial[&id]), vec![0.0; optimizer.kind.state_len(len)]);
        let (weights, state) = self.rows.entry(id).or_insert_with(fresh);
        let gradient =
            Vec::from_iter(gradient.iter().zip(&*weights).map(|(g, w)| g + optimizer.weight_decay * w));
        let (eps, [beta1, beta2], [beta, l1, l2]) = (optimizer.eps(), optimizer.betas(), optimizer.ftrl());
        match optimizer.kind {
            OptimizerKind::RowwiseAdagrad => {
                state[0] += gradient.iter().map(|g| g * g).sum::<f64>() / len as f64
            }
            OptimizerKind::Adam => state[2 * len] = step.map_or(state[2 * len] + 1.0, |step| step as f64),
            _ => {}
        }
        for (at, (w, g)) in weights.iter_mut().zip(gradient).enumerate() {
            match optimizer.kind {
                OptimizerKind::Sgd => *w -= rate * g,
                OptimizerKind::RowwiseAdagrad => *w -= rate * g / (state[0].sqrt() + eps),
                OptimizerKind::Adagrad => {
                    state[at] += g * g;
                    *w -= rate * g / (state[at].sqrt() + eps);
                }
                OptimizerKind::Adam => {
                    state[at] = beta1 * state[at] + (1.0 - beta1) * g;
                    state[len + at] = beta2 * state[len + at] + (1.0 - beta2) * g * g;
                    let size =
                        rate * (1.0 - beta2.powf(state[2 * len])).sqrt() / (1.0 - beta1.powf(state[2 * len]));
                    *w -= size * state[at] / (state[len + at].sqrt() + eps);
                }
                OptimizerKind::Ftrl => {
                    let sigma = ((state[len + at] + g * g).sqrt() - state[len + at].sqrt()) / rate;
                    let (z, n) = (state[at] + g - sigma * *w, state[len + at] + g * g);
                    (state[at], state[len + at]) = (z, n);
                    *w = if z.abs() <= l1 {
                        0.0
                    } else {
                        -(z - z.signum() * l1) / ((beta + n.sqrt()) / rate + l2)
                    };
                }
            }
        }
    }

    /// Follows a write that the table has taken. Half precision rounds by chance, so each weight is
    /// checked to be a neighbour of the exact one, and then taken as it is.
    #[track_caller]
    pub fn follow(&mut self, write: &Write, table: &super::Table) {
        self.write(write);
        let spacing = match self.dtype {
            Dtype::Float32 | Dtype::Int8 => return,
            Dtype::Float16 => 0.5_f64.powi(10),
            Dtype::Bfloat16 => 0.5_f64.powi(7),
        };
        for (id, found) in write.ids().iter().zip(table.get(write.ids()).chunks(self.dimension)) {
            for (exact, found) in
                self.rows.get_mut(id).into_iter().flat_map(|row| &mut row.0).zip(widen(found))
            {
                assert!(
                    (found - *exact).abs() <= spacing * exact.abs() + 2e-5,
                    "id {id}: {found}, not {exact}"
                );
                *exact = found;
            }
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
