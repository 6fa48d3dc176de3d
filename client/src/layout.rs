//! Where a table's shards are, and how a client notices that they have moved.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use embank_api::spec::TableSpec;
use embank_api::status::TableStatus;
use embank_api::{Code, Result};
use rand::seq::IndexedRandom;
use reqwest::Method;

use crate::node::Retries;
use crate::replicas::Replicas;
use crate::{Node, RemoteShard, Session};

/// A call that lasts this long makes the client ask for the layout, and again at growing intervals.
const FIRST_CHECK_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_CHECK_PAUSE: Duration = Duration::from_secs(4);
/// New replicas, and a table that grew from one shard, make no call fail.
const ROUTINE_CHECK_PAUSE: Duration = Duration::from_secs(30);
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);

/// The URLs of each shard's nodes. Empty unless the shards run apart.
pub(crate) type Addresses = Vec<Vec<String>>;

pub(crate) fn addresses_in(status: &TableStatus) -> Addresses {
    let Some(follow) = &status.follow else {
        let all: Option<_> = status.shards.iter().map(|shard| Some(vec![shard.address.clone()?])).collect();
        return all.unwrap_or_default();
    };
    let of_shard = |shard| {
        let replicas = follow.replicas.iter().filter(|replica| replica.shard == shard);
        replicas
            .map(|replica| replica.address.clone())
            .collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty())
    };
    (0..status.spec.shards).map(of_shard).collect::<Option<_>>().unwrap_or_default()
}

/// One layout of a table. A request is split by one of these, never by two.
pub(crate) struct Routes {
    /// Takes the calls that any node can answer.
    pub entry: Node,
    pub spec: TableSpec,
    pub addresses: Addresses,
    /// The nodes at `addresses`, if this client may go to them.
    known: Vec<Node>,
    /// Of a table that is trained.
    pub shards: Vec<RemoteShard>,
    /// Of one that follows another.
    pub replicas: Vec<Replicas<RemoteShard>>,
}

pub(crate) struct Layout {
    /// The node that the caller named.
    pub first: Node,
    pub name: String,
    direct: bool,
    /// With when they were last checked.
    routes: Mutex<(Arc<Routes>, Instant)>,
}

impl Routes {
    fn new(first: &Node, entry: Node, session: &Session, direct: bool) -> Result<Self> {
        let Session { name, spec, addresses, .. } = session;
        let nodes = |urls: &Vec<String>| urls.iter().map(|url| first.at(url)).collect();
        let mut owners: Vec<Vec<_>> =
            addresses.iter().filter(|_| direct).map(nodes).collect::<Result<_>>()?;
        // Loopback that leads to a cluster is a port-forward, from where the pods are out of reach.
        if first.is_loopback() && !owners.iter().flatten().all(Node::is_loopback) {
            owners.clear();
        }
        let known = owners.concat();
        let (table, shards, dimension) = (name, spec.shards, spec.dimension as usize);
        let remote = |node: &Node, shard| {
            // A replica that fails is passed over, not waited for.
            let node = if spec.follow.is_some() { node.impatient() } else { node.clone() };
            RemoteShard { node, table: table.clone(), shard, shards, dimension }
        };
        let of_shard =
            |(shard, nodes): (u32, &Vec<Node>)| nodes.iter().map(|it| remote(it, Some(shard))).collect();
        let remotes: Vec<Vec<_>> = match known.len() {
            0 | 1 => vec![vec![remote(&entry, None)]],
            _ => (0..).zip(&owners).map(of_shard).collect(),
        };
        let (shards, replicas) = match spec.follow {
            None => (remotes.concat(), Vec::new()),
            Some(_) => (Vec::new(), remotes.into_iter().map(Replicas::new).collect()),
        };
        Ok(Self { entry, spec: spec.clone(), addresses: addresses.clone(), known, shards, replicas })
    }
}

impl Layout {
    pub fn new(first: Node, session: &Session, direct: bool) -> Result<Self> {
        let routes = Arc::new(Routes::new(&first, first.clone(), session, direct)?);
        Ok(Self { first, name: session.name.clone(), direct, routes: Mutex::new((routes, Instant::now())) })
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, (Arc<Routes>, Instant)> {
        self.routes.lock().expect("no holder panics")
    }

    pub fn routes(&self) -> Arc<Routes> {
        self.lock().0.clone()
    }

    /// Asks the entry, the first URL and one other node, until one describes a table that can be used.
    /// It sends no epoch: after a rollback, the call itself must get to the new shards to be told.
    async fn check(&self) {
        let routes = self.routes();
        let other = routes.known.choose(&mut rand::rng());
        let mut asked = Vec::new();
        for node in [&routes.entry, &self.first].into_iter().chain(other) {
            if asked.contains(&node.url()) {
                continue;
            }
            asked.push(node.url());
            let call = node.call(Method::GET, &["v1", "tables", &self.name]);
            let status =
                tokio::time::timeout(STATUS_TIMEOUT, call.patience_at_most(Duration::ZERO).receive());
            if let Ok(Ok(status)) = status.await
                && self.adopt(&routes, node, status)
            {
                return;
            }
        }
    }

    /// Takes the layout that `entry` described, unless another was taken since `seen`.
    pub fn adopt(&self, seen: &Arc<Routes>, entry: &Node, status: TableStatus) -> bool {
        let (ours, theirs) = (&seen.spec, &status.spec);
        let is_same_table =
            ours.dimension == theirs.dimension && ours.follow.is_some() == theirs.follow.is_some();
        // While a serving table changes its shard count, the new nodes answer before all are ready.
        if !is_same_table || status.follow.as_ref().is_some_and(|follow| follow.version.is_none()) {
            return false;
        }
        let session = Session::of(&self.first, status);
        if (entry.url(), &session.addresses, session.spec.shards)
            != (seen.entry.url(), &seen.addresses, ours.shards)
        {
            let Ok(routes) = Routes::new(&self.first, entry.clone(), &session, self.direct) else {
                return false;
            };
            let current = &mut self.lock().0;
            if Arc::ptr_eq(current, seen) {
                *current = routes.into();
            }
        }
        true
    }

    /// Starts a call, which may be sent by several layouts in turn.
    pub fn journey(self: &Arc<Self>) -> Journey<'_> {
        let (routes, checked) = &mut *self.lock();
        if checked.elapsed() > ROUTINE_CHECK_PAUSE && !routes.known.is_empty() {
            *checked = Instant::now();
            let layout = self.clone();
            tokio::spawn(async move { layout.check().await });
        }
        Journey { layout: self, retries: Retries::from_now(self.first.patience()) }
    }

    async fn leaves(&self, routes: &Arc<Routes>) {
        let mut pause = FIRST_CHECK_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            self.check().await;
            if !Arc::ptr_eq(routes, &self.routes()) {
                return;
            }
            pause = LONGEST_CHECK_PAUSE.min(2 * pause);
        }
    }
}

pub(crate) struct Journey<'a> {
    layout: &'a Layout,
    retries: Retries,
}

impl Journey<'_> {
    /// Gives the outcome of an attempt by `routes`, or nothing if the whole call is to be made again.
    ///
    /// The attempt retries its own parts. It is given up once the table is seen to have moved, since its
    /// nodes may be gone for good.
    pub async fn attempt<T>(
        &mut self,
        routes: &Arc<Routes>,
        attempt: impl Future<Output = Result<T>>,
    ) -> Option<Result<T>> {
        // Nothing is sent again after the patience, so that a write's key is still remembered.
        let may_move = async {
            if !routes.known.is_empty() {
                self.layout.leaves(routes).await;
                if self.retries.has_time() {
                    return;
                }
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            outcome = attempt => outcome,
            () = may_move => return None,
        };
        match outcome {
            // The nodes switch a moment apart, so the status may not show the move yet.
            Err(error) if error.code == Code::WrongShard => {
                self.layout.check().await;
                let has_moved = !Arc::ptr_eq(routes, &self.layout.routes());
                (!has_moved && !self.retries.pause().await).then_some(Err(error))
            }
            outcome => Some(outcome),
        }
    }
}
