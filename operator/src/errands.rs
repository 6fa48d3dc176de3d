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

    /// Gives the last outcome at once, and starts `work` unless its like is running or has only just run.
    /// The table is reconciled again if the outcome changes.
    pub fn latest<T: Clone + PartialEq + Send + 'static>(
        &self,
        table: &EmbeddingTable,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (key, mut all) = ((table.uid(), TypeId::of::<T>()), self.all.lock());
        all.retain(|_, errand| errand.started.is_some_and(|started| started.elapsed() < MEMORY));
        let errand = all.entry(key.clone()).or_default();
        let last = errand.outcome.as_ref().and_then(|outcome| outcome.downcast_ref::<T>()).cloned();
        if errand.is_running || errand.started.is_some_and(|started| started.elapsed() < SHORTEST_PERIOD) {
            return last;
        }
        (errand.started, errand.is_running) = (Some(Instant::now()), true);
        let (all, reconciles, table) =
            (self.all.clone(), self.reconciles.clone(), ObjectRef::from_obj(table));
        let known = last.clone();
        tokio::spawn(async move {
            let outcome = work.await;
            let is_news = known.as_ref() != Some(&outcome);
            if let Some(errand) = all.lock().get_mut(&key) {
                errand.outcome = Some(Box::new(outcome));
                errand.is_running = false;
            }
            if is_news {
                let _ = reconciles.unbounded_send(table);
            }
        });
        last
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
