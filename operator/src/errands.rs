//! Calls to a table's nodes, made beside its reconciles.
//!
//! A node that is dying can take seconds to fail a call. A reconcile that waited for it would miss what
//! happens to the pods meanwhile, and then write what it had seen before.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::channel::mpsc::UnboundedSender;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;

use crate::crd::EmbeddingTable;

/// A new outcome causes a reconcile, which runs the errand again. This keeps that from spinning.
const SHORTEST_PERIOD: Duration = Duration::from_millis(900);
/// Far longer than a table goes between reconciles, so only a table that is gone is forgotten.
const MEMORY: Duration = Duration::from_secs(300);

/// A table has one errand for each type of outcome.
type Key = (Option<String>, TypeId);

#[derive(Default)]
struct Errand {
    started: Option<Instant>,
    is_running: bool,
    outcome: Option<Box<dyn Any + Send>>,
}

pub struct Errands {
    all: Arc<Mutex<HashMap<Key, Errand>>>,
    reconciles: UnboundedSender<ObjectRef<EmbeddingTable>>,
}

impl Errands {
    pub fn new(reconciles: UnboundedSender<ObjectRef<EmbeddingTable>>) -> Self {
        Self { all: Arc::default(), reconciles }
    }

    /// Of the last errand of that type to end.
    pub fn outcome<T: Clone + 'static>(&self, table: &EmbeddingTable) -> Option<T> {
        self.all.lock().get(&(table.uid(), TypeId::of::<T>()))?.outcome.as_ref()?.downcast_ref().cloned()
    }

    /// Does nothing if its like is running or has only just run. The table is reconciled again if the
    /// outcome changes.
    pub fn start<T: PartialEq + Send + 'static>(
        &self,
        table: &EmbeddingTable,
        work: impl Future<Output = T> + Send + 'static,
    ) {
        let (key, mut all) = ((table.uid(), TypeId::of::<T>()), self.all.lock());
        all.retain(|_, errand| errand.started.is_some_and(|started| started.elapsed() < MEMORY));
        let errand = all.entry(key.clone()).or_default();
        if errand.is_running || errand.started.is_some_and(|started| started.elapsed() < SHORTEST_PERIOD) {
            return;
        }
        (errand.started, errand.is_running) = (Some(Instant::now()), true);
        let (all, reconciles, table) =
            (self.all.clone(), self.reconciles.clone(), ObjectRef::from_obj(table));
        tokio::spawn(async move {
            let (outcome, mut all) = (work.await, all.lock());
            let errand = all.entry(key).or_default();
            if errand.outcome.as_ref().and_then(|last| last.downcast_ref()) != Some(&outcome) {
                let _ = reconciles.unbounded_send(table);
            }
            errand.outcome = Some(Box::new(outcome));
            errand.is_running = false;
        });
    }

    /// Starts an errand, and gives the outcome of the one before.
    pub fn latest<T: Clone + PartialEq + Send + 'static>(
        &self,
        table: &EmbeddingTable,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        self.start(table, work);
        self.outcome(table)
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use futures::channel::{mpsc, oneshot};
    use serde_json::json;

    use super::*;
    use crate::table::tests::resource;

    #[tokio::test]
    async fn a_call_that_hangs_holds_nobody_up_and_its_outcome_brings_a_reconcile() {
        let ((sender, mut reconciles), table) = (mpsc::unbounded(), resource(json!({"dimension": 8})));
        let (errands, (answer, call)) = (Errands::new(sender), oneshot::channel());
        assert_eq!(errands.latest(&table, async { call.await.unwrap() }), None::<u32>);
        assert_eq!(errands.latest::<u32>(&table, async { unreachable!("one is running") }), None);

        answer.send(7).unwrap();
        assert_eq!(reconciles.next().await.unwrap().name, "movies");
        assert_eq!(errands.latest(&table, std::future::pending::<u32>()), Some(7));
    }
}
