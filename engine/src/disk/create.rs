//! Creates a shard's folder, empty or from a checkpoint. It is built under another name, so a
//! folder that exists is whole, and anything missing from one is damage.

use std::path::{Path, PathBuf};

use embank_api::key::shard_range;
use embank_api::spec::first_difference;
use embank_api::status::Knowledge;
use embank_api::{Code, Result};

use super::inherited::Inherited;
use super::snapshot::{self, Summary};
use super::{FORMAT, Folder, STATE, Stamp, State, Tick, base_in, checkpoints_in, durable, journal_in};
use crate::config::Shape;
use crate::journal::Journal;
use crate::store::Store;

const FIRST_BASE: u64 = 1;

/// A checkpoint to create a shard from.
pub struct Seed {
    /// Tells this checkpoint from all others.
    pub origin: String,
    /// The folders of those of its shards whose keys overlap this shard's, on the same disk.
    pub parts: Vec<PathBuf>,
}

/// What a shard takes over from those that it replaces.
#[derive(Clone)]
pub struct Succession {
    pub generation: u64,
    /// With the births of the new shards.
    pub knowledge: Knowledge,
    /// See [`Past::made`](super::Past::made).
    pub made: u64,
}

impl Folder {
    /// Refuses to put an empty shard in the place of a lost one.
    pub fn create(&self, seed: Option<Seed>) -> Result<()> {
        if let Some(loss) = self.loss().filter(|_| seed.is_none()) {
            return Err(Code::Corrupt.error(loss));
        }
        let state = self.first_state(seed.as_ref(), &Knowledge::default(), "");
        self.build(&seed.map(|seed| seed.parts).unwrap_or_default(), state, &|_| Ok(())).map(drop)
    }

    /// Creates the shard in the place of one that was lost, of which its table knows `known`.
    pub fn recreate(&self, seed: Seed, known: &Knowledge, generation: u64) -> Result<()> {
        let why = format!(", after shard {} lost its volume", self.stamp.shard);
        let state = State { generation, ..self.first_state(Some(&seed), known, &why) };
        self.build(&seed.parts, state, &|_| Ok(())).map(drop)
    }

    /// Creates the shard from the last checkpoint of another number of shards, with their idempotency
    /// keys and in their epoch. Gives its number of rows.
    pub fn succeed(&self, seed: Seed, succession: &Succession, tick: Tick) -> Result<u64> {
        let Succession { generation, knowledge, made } = succession.clone();
        let first = self.first_state(Some(&seed), &knowledge, "");
        self.build(&seed.parts, State { generation, inherits: true, made, knowledge, ..first }, tick)
    }

    /// In a new epoch.
    fn first_state(&self, seed: Option<&Seed>, known: &Knowledge, why: &str) -> State {
        let origin = seed.map(|seed| seed.origin.clone());
        let base_is = origin.as_ref().map_or("its creation".into(), |origin| format!("checkpoint {origin}"));
        let epoch = known.epoch.next(format!("{base_is}{why}"), jiff::Timestamp::now());
        let mut knowledge = Knowledge { epoch: epoch.clone(), ..known.clone() };
        if !known.births.is_empty() {
            knowledge.returns.insert(self.stamp.shard, epoch.number);
        }
        State {
            format: FORMAT,
            stamp: self.stamp.clone(),
            generation: 0,
            inherits: false,
            base: FIRST_BASE,
            base_is,
            birth: known.births.get(self.stamp.shard as usize).copied().unwrap_or(epoch.number),
            made: epoch.number,
            knowledge,
            unlogged: false,
            origin,
            held_for: None,
            restored: None,
        }
    }

    fn build(&self, parts: &[PathBuf], state: State, tick: Tick) -> Result<u64> {
        let draft = self.path.with_added_extension("new");
        durable::remove(&draft)?;
        durable::create_folder(&checkpoints_in(&draft))?;
        Journal::create(&journal_in(&draft), FIRST_BASE)?;
        let rows = self.stamp.assemble(parts, &base_in(&draft, FIRST_BASE), tick)?;
        if state.inherits {
            Inherited::collect(parts, &self.stamp, &draft)?;
        }
        durable::write_json(&draft.join(STATE), &state)?;
        snapshot::unlink(&self.path)?;
        durable::rename(&draft, &self.path)?;
        *self.state.lock() = Some(state);
        durable::remove(&self.downloads()).map(|()| rows)
    }
}

impl Stamp {
    pub fn shard(&self) -> u32 {
        self.shard
    }

    pub fn shards(&self) -> u32 {
        self.shards
    }

    /// Makes `to` a snapshot of this shard's rows in `parts`, whole or absent, and counts them. It ticks
    /// once for each part.
    pub fn assemble(&self, parts: &[PathBuf], to: &Path, tick: Tick) -> Result<u64> {
        for part in parts {
            let summary = Summary::read(part)?;
            if let Some((field, stored, wanted)) = first_difference(&summary.layout, &self.layout) {
                return Err(Code::InvalidConfig
                    .error(format!("the checkpoint has {field} {stored}, but the table has {wanted}")));
            }
            if (summary.shard, summary.shards) == (self.shard, self.shards) {
                return snapshot::link(part, to).map(|()| summary.rows);
            }
        }
        let (live, draft) = (to.with_added_extension("live"), to.with_added_extension("new"));
        durable::remove(&live)?;
        durable::create_folder(&live)?;
        let store = Store::create(&live, Shape::of(&self.layout))?;
        let (range, mut rows) = (shard_range(self.shard, self.shards), 0);
        for part in parts {
            let copied = store.copy_from(part, &range)?;
            tick(copied * self.layout.row_bytes() as u64)?;
            rows += copied;
        }
        store.link_into(&draft)?;
        drop(store);
        self.summarise(&draft, rows)?;
        durable::remove(&live)?;
        durable::rename(&draft, to).map(|()| rows)
    }

    pub(super) fn summarise(&self, snapshot: &Path, rows: u64) -> Result<()> {
        let Self { layout, shard, shards, .. } = *self;
        Summary { format: FORMAT, layout, shard, shards, rows }.write(snapshot)
    }
}
