//! Creates a shard's folder, empty or from a checkpoint. It is built under another name, so a
//! folder that exists is whole, and anything missing from one is damage.

use std::path::{Path, PathBuf};

use embank_api::key::shard_range;
use embank_api::spec::first_difference;
use embank_api::status::Knowledge;
use embank_api::{Code, Result};

use super::snapshot::{self, Summary};
use super::{FORMAT, Folder, STATE, State, base_in, checkpoints_in, durable, journal_in};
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

impl Folder {
    /// Refuses to put an empty shard in the place of a lost one.
    pub fn create(&self, seed: Option<Seed>) -> Result<()> {
        if let Some(loss) = self.loss().filter(|_| seed.is_none()) {
            return Err(Code::Corrupt.error(loss));
        }
        self.build(seed, &Knowledge::default(), "")
    }

    /// Creates the shard in the place of one that was lost, of which its table knows `known`.
    pub fn recreate(&self, seed: Seed, known: &Knowledge) -> Result<()> {
        self.build(Some(seed), known, &format!(", after shard {} lost its volume", self.stamp.shard))
    }

    fn build(&self, seed: Option<Seed>, known: &Knowledge, why: &str) -> Result<()> {
        let draft = self.path.with_added_extension("new");
        durable::remove(&draft)?;
        durable::create_folder(&checkpoints_in(&draft))?;
        Journal::create(&journal_in(&draft), FIRST_BASE)?;
        self.create_base(&draft, seed.as_ref().map_or(&[], |seed| &seed.parts))?;

        let origin = seed.map(|seed| seed.origin);
        let base_is = origin.as_ref().map_or("its creation".into(), |origin| format!("checkpoint {origin}"));
        let epoch = known.epoch.next(format!("{base_is}{why}"), jiff::Timestamp::now());
        let mut knowledge = Knowledge { epoch: epoch.clone(), ..known.clone() };
        if !known.births.is_empty() {
            knowledge.returns.insert(self.stamp.shard, epoch.number);
        }
        let state = State {
            format: FORMAT,
            stamp: self.stamp.clone(),
            base: FIRST_BASE,
            base_is,
            birth: known.births.get(self.stamp.shard as usize).copied().unwrap_or(epoch.number),
            made: epoch.number,
            knowledge,
            unlogged: false,
            origin,
            held_for: None,
            restored: None,
        };
        durable::write_json(&draft.join(STATE), &state)?;
        snapshot::unlink(&self.path)?;
        durable::rename(&draft, &self.path)?;
        *self.state.lock() = Some(state);
        durable::remove(&self.downloads())
    }

    fn create_base(&self, draft: &Path, parts: &[PathBuf]) -> Result<()> {
        let (stamp, base) = (&self.stamp, base_in(draft, FIRST_BASE));
        for part in parts {
            let summary = Summary::read(part)?;
            if let Some((field, stored, wanted)) = first_difference(&summary.layout, &stamp.layout) {
                return Err(Code::InvalidConfig
                    .error(format!("the checkpoint has {field} {stored}, but the table has {wanted}")));
            }
            if (summary.shard, summary.shards) == (stamp.shard, stamp.shards) {
                return snapshot::link(part, &base);
            }
        }
        let store = Store::create(&draft.join("live"), Shape::of(&stamp.layout))?;
        let range = shard_range(stamp.shard, stamp.shards);
        let rows = parts.iter().map(|part| store.copy_from(part, &range)).sum::<Result<u64>>()?;
        store.link_into(&base)?;
        self.summarise(&base, rows)
    }
}
