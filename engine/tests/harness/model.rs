//! Drives every operation, and every way to restart, against [`Reference`].
//!
//! `EMBANK_SEEDS=100..200` runs other seeds, and `EMBANK_SEEDS=7..8` replays one that failed.

use std::collections::HashSet;

use embank_api::checkpoint::CheckpointId;
use embank_api::request::{Bags, Import, Lookup, Missing, Pooling, Update, Write};
use embank_api::spec::Durability;
use rand::prelude::*;
use serde_json::{Value, json};

use super::reference::Reference;
use super::{AWKWARD_IDS, Fixture, Table, checkpoint_id};

const STEPS: usize = 250;
const OTHER_IDS: usize = 300;

pub fn run_seeds(count: u64, caches: impl Fn(u64, &mut StdRng) -> Value) {
    let chosen = std::env::var("EMBANK_SEEDS").unwrap_or(format!("0..{count}"));
    let (first, end) = chosen.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let mut random = StdRng::seed_from_u64(seed);
        let mut optimizer = [
            json!({"type": "sgd"}),
            json!({"type": "adagrad"}),
            json!({"type": "rowwiseAdagrad"}),
            json!({"type": "adam", "beta2": 0.99}),
            json!({"type": "ftrl", "l1": 0.5, "l2": 0.25}),
        ][seed as usize % 5]
            .clone();
        // A tiny eps would turn the rounding of a sum near zero into a whole step.
        (optimizer["learningRate"], optimizer["eps"]) = (json!(0.125), json!(0.25));
        optimizer["weightDecay"] = json!([0.0, 0.0, 0.0625].choose(&mut random));
        let dimension = [1, 3, 8, 64, 131, 12, 260][seed as usize % 7];
        let spec = json!({
            "dimension": dimension,
            "dtype": (["float32", "float16", "float32", "float32", "bfloat16", "float32"][seed as usize % 6]),
            "optimizer": optimizer,
            "initializer": {"low": -1, "high": 1, "seed": seed},
            "durability": if seed % 4 == 3 { "checkpoint" } else { "journal" },
            "expireAfter": ([0, 3, 4].contains(&(seed % 8))).then_some("100s"),
            "admission": (seed % 3 == 1).then(|| json!({"minUpdates": 2 + seed % 4, "size": "1Mi"})),
            "caches": caches(seed, &mut random),
        });
        println!("seed {seed}: {spec}");
        Run::new(Fixture::new(spec), random).drive();
    }
}

/// A tier of one of these sizes, or one that holds every id of the model.
pub fn any_tier(random: &mut StdRng, rows: &[u32]) -> Value {
    match *["frequency", "frequency", "frequency", "lru", "lru", "full"].choose(random).unwrap() {
        "full" => json!({"rows": AWKWARD_IDS.len() + OTHER_IDS, "policy": "full"}),
        policy => json!({"rows": rows.choose(random), "policy": policy}),
    }
}

/// Makes requests over some ids, a few of which are popular.
pub struct Requests {
    pub random: StdRng,
    pub ids: Vec<i64>,
    pub dimension: usize,
    pub state_len: usize,
}

impl Requests {
    pub fn some_ids(&mut self, count: usize) -> Vec<i64> {
        let spread = *[3, 20, self.ids.len(), self.ids.len()].choose(&mut self.random).unwrap();
        (0..count).map(|_| self.ids[self.random.random_range(0..spread)]).collect()
    }

    fn batch(&mut self) -> Vec<i64> {
        let count = *[0, 1, 2, 5, 17, 33, 70, 200, 200, 1500].choose(&mut self.random).unwrap();
        self.some_ids(count)
    }

    pub fn numbers(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.random.random_range(-16..=16) as f32 / 16.0).collect()
    }

    fn bags(&mut self, id_count: usize) -> Option<Bags<'static>> {
        let more = *[0, 3, id_count / 4, id_count + 2].choose(&mut self.random).unwrap();
        let mut offsets: Vec<_> =
            (0..more).map(|_| self.random.random_range(0..=id_count as i64)).chain([0]).collect();
        offsets.sort();
        let pooling = *[Pooling::Sum, Pooling::Mean].choose(&mut self.random).unwrap();
        let weights = self.random.random_bool(0.5).then(|| self.numbers(id_count).into());
        self.random.random_bool(0.6).then(|| Bags { offsets: offsets.into(), pooling, weights })
    }

    pub fn lookup(&mut self, ids: Vec<i64>) -> Lookup<'static> {
        let missing =
            *[Missing::Init, Missing::Init, Missing::Zeros, Missing::Error].choose(&mut self.random).unwrap();
        Lookup { bags: self.bags(ids.len()), ids: ids.into(), missing }
    }

    pub fn write(&mut self, ids: Vec<i64>) -> Write<'static> {
        match self.random.random_range(0..7) {
            0 => Write::Put { values: self.numbers(ids.len() * self.dimension).into(), ids: ids.into() },
            1 => Write::Delete { ids: ids[..ids.len() / 4].to_vec().into() },
            2 => {
                let state_len = if self.random.random() { self.state_len } else { 0 };
                let state = self
                    .numbers(ids.len() * state_len)
                    .into_iter()
                    .map(|number| 1.0 + number.abs())
                    .collect();
                Write::Import(Import {
                    values: self.numbers(ids.len() * self.dimension).into(),
                    ids: ids.into(),
                    state,
                })
            }
            _ => {
                let lookup = self.lookup(ids);
                let gradients = self.numbers(lookup.result_rows() * self.dimension).into();
                let learning_rate = self.random.random_bool(0.3).then_some(0.03);
                Write::Update(Update {
                    ids: lookup.ids,
                    gradients,
                    bags: lookup.bags,
                    learning_rate,
                    step: self.random.random_bool(0.5).then(|| self.random.random_range(1..50)),
                })
            }
        }
    }
}

struct Run {
    table: Option<Table>,
    fixture: Fixture,
    requests: Requests,
    reference: Reference,
    /// What a crash without a journal goes back to.
    saved: Reference,
    /// Checkpoints that writes may have overtaken, and what they must hold.
    checkpoints: Vec<(CheckpointId, Reference)>,
    keyed: Vec<(String, Write<'static>)>,
    epochs: HashSet<u64>,
}

impl Run {
    fn new(fixture: Fixture, mut random: StdRng) -> Self {
        let ids: Vec<_> = AWKWARD_IDS.into_iter().chain((0..OTHER_IDS).map(|_| random.random())).collect();
        let table = fixture.open();
        let reference = Reference::new(&fixture.config.table.spec, &ids, &table.get(&ids));
        Self {
            requests: Requests { random, ids, dimension: table.dimension, state_len: fixture.state_len() },
            epochs: [table.shard.epoch().number].into(),
            table: Some(table),
            fixture,
            saved: reference.clone(),
            reference,
            checkpoints: Vec::new(),
            keyed: Vec::new(),
        }
    }

    fn table(&self) -> &Table {
        self.table.as_ref().unwrap()
    }

    fn drive(mut self) {
        for step in 0..STEPS {
            let ids = self.requests.batch();
            match self.requests.random.random_range(0..100) {
                0..5 if self.fixture.config.table.spec.expire_after.is_some() => self.wait(),
                0..33 => {
                    let lookup = self.requests.lookup(ids);
                    self.reference.check(&lookup, self.table().read(&lookup));
                }
                33..83 => self.write(step, ids),
                83..87 => {
                    if let Some((key, write)) = self.keyed.choose(&mut self.requests.random) {
                        self.table().shard.write(write, Some(key)).unwrap();
                    }
                }
                87..91 => self.table().shard.prefetch(&ids).unwrap(),
                91..95 => {
                    self.table().shard.begin_checkpoint(&checkpoint_id(step)).unwrap();
                    self.checkpoints.push((checkpoint_id(step), self.reference.clone()));
                    self.saved = self.reference.clone();
                }
                95..97 => self.restart(true),
                _ => self.restart(false),
            }
            assert_eq!(self.table().rows(), self.reference.rows.len() as u64, "step {step}");
        }
        self.restart(true);
    }

    fn write(&mut self, step: usize, ids: Vec<i64>) {
        let write = self.requests.write(ids);
        let key = step.is_multiple_of(2).then(|| step.to_string());
        self.table().shard.write(&write, key.as_deref()).unwrap();
        self.reference.follow(&write, self.table.as_ref().unwrap());
        self.keyed.extend(key.map(|key| (key, write)));
    }

    fn wait(&mut self) {
        let seconds = *[1, 25, 50, 50, 100].choose(&mut self.requests.random).unwrap();
        // The first round stamps every row with the time at which it was written.
        self.table().shard.expire().unwrap();
        self.fixture.wait(seconds);
        self.table().shard.expire().unwrap();
        self.reference.wait(seconds);
    }

    /// Rows, and by way of one more step, their optimiser state.
    fn check_copy(&mut self, id: &CheckpointId, mut expected: Reference) {
        let copy = self.fixture.restored(id);
        let (table, ids) = (copy.open(), self.requests.ids.clone());
        assert_eq!(table.rows(), expected.rows.len() as u64);
        expected.counts.clear();
        let gradients = self.requests.numbers(ids.len() * table.dimension);
        table.update(&ids, &gradients);
        expected.follow(&super::update(&ids, &gradients), &table);
        expected.check(&Lookup::of(&ids), Ok(table.get(&ids)));
    }

    fn restart(&mut self, cleanly: bool) {
        let rolls_back = !cleanly && self.fixture.config.table.spec.durability == Durability::Checkpoint;
        let mut checkpoints = std::mem::take(&mut self.checkpoints);
        // With a journal, a crash may as well interrupt the last cut.
        if !cleanly && !rolls_back {
            checkpoints.pop();
        }
        for (id, expected) in checkpoints {
            assert_eq!(self.table().shard.local_checkpoint(&id).unwrap().rows, expected.rows.len() as u64);
            self.check_copy(&id, expected);
        }
        if cleanly {
            self.table().shard.close().unwrap();
            self.saved = self.reference.clone();
        }
        if rolls_back {
            self.reference = self.saved.clone();
            self.keyed.clear();
        }
        self.table = None;
        // Rows don't age while the shard is down, and it keeps no counts.
        self.fixture.wait(1000);
        self.reference.counts.clear();
        self.table = Some(self.fixture.open());
        assert_eq!(self.epochs.insert(self.table.as_ref().unwrap().shard.epoch().number), rolls_back);
        let everything = Lookup::of(&self.requests.ids);
        self.reference.check(&everything, self.table().read(&everything));
    }
}

/// Batches of real size against the real bounds, so that threads share the work.
pub fn run_large(caches: Value, dimension: usize, optimizer: &str, rows: usize, batch: usize) {
    let optimizer = json!({"type": optimizer, "eps": 0.25});
    let fixture =
        Fixture::full_size(json!({"dimension": dimension, "optimizer": optimizer, "caches": caches}));
    let mut random = StdRng::seed_from_u64(dimension as u64);
    let ids: Vec<i64> = (0..rows).map(|_| random.random()).collect();
    let table = fixture.open();
    let mut reference = Reference::new(&fixture.config.table.spec, &ids, &table.get(&ids));
    let mut requests = Requests { random, ids: ids.clone(), dimension, state_len: fixture.state_len() };
    let mut saved = None;
    for step in 0..16 {
        let (written, read) = (requests.some_ids(batch), requests.some_ids(batch));
        let (write, lookup) = (requests.write(written), requests.lookup(read));
        table.shard.write(&write, None).unwrap();
        reference.write(&write);
        reference.check(&lookup, table.read(&lookup));
        if step == 8 {
            table.shard.begin_checkpoint(&checkpoint_id(0)).unwrap();
            saved = Some(reference.clone());
        }
    }
    table.shard.local_checkpoint(&checkpoint_id(0)).unwrap();
    drop(table);
    for (fixture, expected) in [(&fixture.restored(&checkpoint_id(0)), saved.unwrap()), (&fixture, reference)]
    {
        let table = fixture.open();
        assert_eq!(table.rows(), expected.rows.len() as u64);
        expected.check(&Lookup::of(&ids), Ok(table.get(&ids)));
    }
}
