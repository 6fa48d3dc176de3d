//! All shards of a table, and what they know of each other.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use embank_api::status::{Epoch, Knowledge};
use embank_api::{Result, ensure};
use embank_client::route::Destination;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;

use crate::local::LocalShard;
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
            shards.learn(&shard.learn(&shards.membership, &Knowledge::default())?);
        }
        Ok(shards)
    }

    pub fn local(&self) -> impl Iterator<Item = &LocalShard> {
        self.places.iter().filter_map(Place::local)
    }

    pub fn check_sound(&self) -> Result<()> {
        self.local().try_for_each(|shard| shard.slot.check_sound())
    }

    pub fn knowledge(&self) -> Knowledge {
        self.knowledge.read().clone()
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

    pub fn request(&self, order: Order) -> PeerRequest {
        PeerRequest { membership: self.membership.clone(), knowledge: Some(self.knowledge()), order }
    }

    /// Gives the shards from `first` on the order, and lets each finish even if another fails.
    pub async fn ask_each<T: DeserializeOwned>(&self, first: usize, order: Order) -> Vec<Result<T>> {
        let request = self.request(order);
        let mut answers = Vec::new();
        // Peers first: a local shard does its work when it is first polled.
        let mut places: Vec<_> = self.places.iter().enumerate().skip(first).collect();
        places.sort_by_key(|(_, place)| !place.is_remote());
        for &(index, place) in &places {
            let request = &request;
            answers.push(async move { (index, place.ask::<T>(request).await) });
        }
        let mut answers = futures::future::join_all(answers).await;
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// A failure that retrying can't mend is reported before one that it can.
    pub async fn ask_all<T: DeserializeOwned>(&self, order: Order) -> Result<Vec<T>> {
        let answers = self.ask_each(0, order).await;
        let errors = answers.iter().filter_map(|answer| answer.as_ref().err());
        match errors.min_by_key(|error| error.code.is_retryable()) {
            Some(error) => Err(error.clone()),
            None => answers.into_iter().collect(),
        }
    }

    /// Asks until no shard has news for the others, so that all have stored the epoch that a client
    /// is then told.
    pub async fn statuses(&self) -> Result<Vec<Report>> {
        loop {
            let told = self.knowledge();
            let reports = self.ask_each::<Report>(0, Order::Status).await;
            reports.iter().flatten().for_each(|report| self.learn(&report.past.knowledge));
            let reports: Result<Vec<_>> = reports.into_iter().collect();
            if let Ok(reports) = &reports
                && self.knowledge().births.is_empty()
            {
                self.introduce(reports)?;
            }
            if self.knowledge() == told {
                self.have_met.fetch_or(reports.is_ok(), Relaxed);
                return reports;
            }
        }
    }

    /// The shards' first meeting makes them a table.
    fn introduce(&self, reports: &[Report]) -> Result<()> {
        let origin = |report: &Report| report.past.origin.clone().unwrap_or("nothing".into());
        for (shard, report) in reports.iter().enumerate() {
            let (first, other) = (origin(&reports[0]), origin(report));
            ensure!(
                first == other,
                InvalidConfig,
                "shard 0 was created from {first}, but shard {shard} from {other}; remove the wrong one's data"
            );
        }
        let births = reports.iter().map(|report| report.past.birth).collect();
        self.learn(&Knowledge { births, ..Knowledge::default() });
        Ok(())
    }
}
