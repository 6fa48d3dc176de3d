//! Holds a shard open, or closed for the moment of a restore, and restricts it during a move.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use embank_api::request::Write;
use embank_api::status::Knowledge;
use embank_api::{Code, Error, Result, ensure};
use embank_client::route::Guards;
use embank_engine::{Folder, Past, Restoration, Shard, ShardConfig};
use parking_lot::RwLock;

pub struct Slot {
    config: ShardConfig,
    content: RwLock<Content>,
    /// Every write holds this until it is durable.
    takes_writes: RwLock<bool>,
    takes_lookups: AtomicBool,
}

/// What clients may do.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Everything,
    Lookups,
    Nothing,
}

#[derive(Clone)]
enum Content {
    Open(Arc<Shard>),
    Held(Arc<Folder>),
    /// On its way from one of those to the other.
    Changing,
    Broken(Error),
    /// Shards of another count have taken its place.
    Retired,
}

impl Content {
    fn open(folder: Folder, config: &ShardConfig) -> Result<Self> {
        let shard = Shard::open_in(folder, config.clone())?;
        shard.folder().load_inherited_keys().map(|()| Self::Open(Arc::new(shard)))
    }
}

fn moving() -> Error {
    Code::Unavailable.error("the table is moving to another number of shards")
}

impl Slot {
    pub fn open(folder: Folder, config: ShardConfig) -> Result<Self> {
        let content = match folder.held_for() {
            Some(_) => Content::Held(Arc::new(folder)),
            None => Content::open(folder, &config)?,
        };
        Ok(Self { config, content: content.into(), takes_writes: true.into(), takes_lookups: true.into() })
    }

    fn refusal(&self, content: &Content) -> Error {
        match content {
            Content::Broken(error) => error.clone(),
            Content::Retired => moving(),
            _ => Code::Unavailable.error(format!("shard {} is being restored", self.config.shard)),
        }
    }

    /// A restore waits until the result is dropped.
    pub fn shard(&self) -> Result<Arc<Shard>> {
        match &*self.content.read() {
            Content::Open(shard) => Ok(shard.clone()),
            other => Err(self.refusal(other)),
        }
    }

    /// As [`Self::shard`], for a client that last saw this epoch.
    pub fn admit(&self, seen: Option<u64>) -> Result<Arc<Shard>> {
        self.takes_lookups.load(SeqCst).then_some(()).ok_or_else(moving)?;
        self.shard().and_then(|shard| shard.epoch().admit(seen).map(|()| shard))
    }

    pub fn write(&self, write: &Write, guards: Guards) -> Result<()> {
        let takes_writes = self.takes_writes.read();
        takes_writes.then_some(()).ok_or_else(moving)?;
        self.admit(guards.epoch)?.write_rest(write, guards.retry_key)
    }

    /// Waits for the writes in flight.
    pub fn restrict(&self, access: Access) {
        *self.takes_writes.write() = access == Access::Everything;
        self.takes_lookups.store(access != Access::Nothing, SeqCst);
    }

    pub fn is_frozen(&self) -> bool {
        !*self.takes_writes.read()
    }

    pub fn retire(&self) {
        let before = std::mem::replace(&mut *self.content.write(), Content::Retired);
        match before {
            Content::Open(shard) => drop(into_sole(shard)),
            Content::Held(folder) => drop(into_sole(folder)),
            _ => {}
        }
    }

    pub fn with_folder<T>(&self, read: impl FnOnce(&Folder) -> T) -> Result<T> {
        let content = self.content.read().clone();
        match &content {
            Content::Open(shard) => Ok(read(shard.folder())),
            Content::Held(folder) => Ok(read(folder)),
            other => Err(self.refusal(other)),
        }
    }

    pub fn past(&self) -> Result<Past> {
        Ok(self.with_folder(Folder::past)?.expect("a slot's folder has been created"))
    }

    /// A held shard stores what it was told when it switches.
    pub fn learn(&self, told: &Knowledge) -> Result<Knowledge> {
        let Ok(shard) = self.shard() else {
            let mut knowledge = self.past()?.knowledge;
            knowledge.learn(told);
            return Ok(knowledge);
        };
        let (knowledge, index) = (shard.learn(told)?, self.config.shard);
        if knowledge.returns.get(&index) > shard.folder().past().map(|past| past.made).as_ref() {
            let error = Code::Corrupt.error(format!(
                "shard {index} came back from the bucket on another volume, and this folder lacks the writes since; \
                 put that volume back, or move this folder away to come back from the bucket again"
            ));
            *self.content.write() = Content::Broken(error.clone());
            return Err(error);
        }
        Ok(knowledge)
    }

    pub fn check_sound(&self) -> Result<()> {
        match &*self.content.read() {
            Content::Open(shard) => shard.check_sound(),
            Content::Broken(error) => Err(error.clone()),
            Content::Held(_) | Content::Changing | Content::Retired => Ok(()),
        }
    }

    /// One thread at a time, like [`Self::switch`].
    pub fn hold(&self, restoration: &Restoration) -> Result<()> {
        self.with_folder(|folder| folder.hold_for(restoration))??;
        self.change(|content| match content {
            Content::Open(shard) => {
                // Nothing of it is needed again, so it isn't stored first.
                drop(into_sole(shard));
                Ok(Content::Held(Arc::new(Folder::lock(&self.config)?)))
            }
            other => Ok(other),
        })
    }

    pub fn switch(&self, restoration: &Restoration, known: &Knowledge) -> Result<()> {
        self.with_folder(|folder| {
            let is_held = folder.held_for().as_ref() == Some(restoration);
            ensure!(is_held, Unavailable, "shard {} isn't held for this restore", self.config.shard);
            folder.switch(restoration, known)
        })??;
        self.change(|content| match content {
            Content::Held(folder) => Content::open(into_sole(folder), &self.config),
            other => Ok(other),
        })
    }

    /// After a failure, only opening the table again goes on from what the folder records.
    fn change(&self, change: impl FnOnce(Content) -> Result<Content>) -> Result<()> {
        let before = std::mem::replace(&mut *self.content.write(), Content::Changing);
        let after = change(before).unwrap_or_else(|error| {
            let shard = self.config.shard;
            Content::Broken(Code::Unavailable.error(format!("shard {shard} must be opened again: {error}")))
        });
        *self.content.write() = after;
        self.check_sound()
    }
}

/// Waits for the calls in flight. None holds its reference across an `await`.
fn into_sole<T>(mut shared: Arc<T>) -> T {
    loop {
        match Arc::try_unwrap(shared) {
            Ok(sole) => return sole,
            Err(still_shared) => shared = still_shared,
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
