//! All shards of a table, and what they know of each other.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use embank_api::Result;
use embank_api::status::{Epoch, Knowledge, ShardStatus};
use embank_client::route::Destination;
use embank_engine::Shard;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;

use crate::place::{Membership, Order, PeerRequest, Place, Report};

pub struct Shards {
    pub places: Vec<Place>,
    pub membership: Membership,
    knowledge: RwLock<Knowledge>,
    have_met: AtomicBool,
}

impl Shards {
    pub fn new(places: Vec<Place>, membership: Membership) -> Result<Self> {
        let shards = Self { places, membership, knowledge: RwLock::default(), have_met: false.into() };
        for shard in shards.local() {
            shards.learn(&shard.learn(&Knowledge::default())?);
        }
        Ok(shards)
    }

    pub fn local(&self) -> impl Iterator<Item = &Shard> {
        self.places.iter().filter_map(Place::local)
    }

    pub fn epoch(&self) -> Epoch {
        self.knowledge.read().epoch.clone()
    }

    pub fn learn(&self, told: &Knowledge) {
        self.knowledge.write().learn(told);
    }

    /// Whether every shard has answered since this node started.
    pub fn have_met(&self) -> bool {
        self.have_met.load(Relaxed)
    }

    async fn ask_each<T: DeserializeOwned>(&self, knowledge: Knowledge, order: Order) -> Vec<Result<T>> {
        let request = PeerRequest { membership: self.membership.clone(), knowledge: Some(knowledge), order };
        let mut answers = Vec::new();
        // Peers first: a local shard does its work when it is first polled.
        let mut places: Vec<_> = self.places.iter().enumerate().collect();
        places.sort_by_key(|(_, place)| !place.is_remote());
        for &(index, place) in &places {
            let request = &request;
            answers.push(async move { (index, place.ask::<T>(request).await) });
        }
        let mut answers = futures::future::join_all(answers).await;
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// Gives every shard the order, and lets each finish even if another fails.
    pub async fn ask_all<T: DeserializeOwned>(&self, order: Order) -> Result<Vec<T>> {
        let knowledge = self.knowledge.read().clone();
        self.ask_each(knowledge, order).await.into_iter().collect()
    }

    /// Asks until no shard has news for the others, so that all have stored the epoch that a client
    /// is then told.
    pub async fn statuses(&self) -> Result<Vec<ShardStatus>> {
        loop {
            let told = self.knowledge.read().clone();
            let reports = self.ask_each::<Report>(told.clone(), Order::Status).await;
            reports.iter().flatten().for_each(|report| self.learn(&report.knowledge));
            let reports: Result<Vec<_>> = reports.into_iter().collect();
            if let Ok(reports) = &reports {
                self.learn(&Knowledge {
                    births: reports.iter().map(|report| report.birth).collect(),
                    ..Knowledge::default()
                });
            }
            if *self.knowledge.read() == told {
                self.have_met.fetch_or(reports.is_ok(), Relaxed);
                return Ok(reports?.into_iter().map(|report| report.status).collect());
            }
        }
    }
}
