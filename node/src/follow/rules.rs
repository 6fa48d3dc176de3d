//! What a node fetches, serves and frees, given what it and its peers hold. No IO.
//!
//! Nothing is agreed on. A lookup names its version, so a stale view can cost a retry but never mix two.
//! The rules only see to it that some version is held by every shard, and that all move to the same next.

use std::ops::Range;

use embank_api::checkpoint::{CheckpointId, LATEST};
use embank_api::follow::ReplicaStatus;

/// The most versions that a node has open. The plan of its memory counts on that.
pub const MOST_HELD: usize = 2;

pub struct View<'a> {
    pub shards: u32,
    /// The shards that this node runs.
    pub own: Range<u32>,
    pub me: &'a ReplicaStatus,
    /// Those that answered.
    pub peers: &'a [ReplicaStatus],
}

impl View<'_> {
    fn in_every_shard(&self, test: impl Fn(&ReplicaStatus) -> bool) -> bool {
        let mut passed = vec![false; self.shards as usize];
        self.own.clone().for_each(|shard| passed[shard as usize] = test(self.me));
        self.peers.iter().filter(|peer| test(peer)).for_each(|peer| passed[peer.shard as usize] = true);
        passed.into_iter().all(|passed| passed)
    }

    fn is_whole(&self, id: &CheckpointId) -> bool {
        self.in_every_shard(|replica| replica.held.contains(id))
    }

    fn is_served_by_a_peer(&self, id: &CheckpointId) -> bool {
        self.peers.iter().any(|peer| peer.serves(id))
    }

    fn target(&self) -> Option<&CheckpointId> {
        self.me.target.as_ref().map(|target| &target.id)
    }

    fn alike(&self) -> impl Iterator<Item = &ReplicaStatus> {
        self.peers.iter().filter(|peer| peer.pin == self.me.pin)
    }

    /// What to fetch when following `latest`. What some node has begun is finished first, or nodes that
    /// load more slowly than checkpoints come would never hold the same one.
    pub fn next<'a>(&'a self, newest: &'a CheckpointId, failed: Option<&CheckpointId>) -> &'a CheckpointId {
        let served = self.me.serving.as_ref().map(|serving| &serving.id);
        // While the newest is damaged, a new replica joins the others where they are.
        let theirs = self.alike().filter_map(|peer| Some(&peer.serving.as_ref()?.id)).max();
        if let Some(theirs) = theirs.filter(|_| served.is_none() && failed.is_some()) {
            return theirs;
        }
        let targets = self.alike().chain([self.me]).filter_map(|replica| Some(&replica.target.as_ref()?.id));
        let is_ahead = |id: &&CheckpointId| Some(*id) > served && *id <= newest && Some(*id) != failed;
        targets.filter(is_ahead).max().unwrap_or(newest)
    }

    /// The held version to serve. `current` is the last choice.
    pub fn choice<'a>(&'a self, current: Option<&'a CheckpointId>) -> Option<&'a CheckpointId> {
        let whole = self.me.held.iter().filter(|id| self.is_whole(id));
        // Waiting for every healthy replica keeps the switch from leaving a shard with fewer.
        let is_due = |id: &CheckpointId| {
            let is_coming =
                |peer: &ReplicaStatus| peer.ready && peer.error.is_none() && !peer.held.contains(id);
            self.is_served_by_a_peer(id) || !self.alike().any(is_coming)
        };
        let is_served = |id| current == Some(id) || self.is_served_by_a_peer(id);
        let best = whole.max_by_key(|&id| (self.target() == Some(id) && is_due(id), is_served(id), id));
        best.or(current)
    }

    /// Whether a replica of the same shard has gone on to a version that this node lacks. Then lookups
    /// are left to that one.
    pub fn is_behind(&self, current: &CheckpointId) -> bool {
        self.peers.iter().filter(|peer| self.own.contains(&peer.shard)).any(|peer| {
            let Some(theirs) = peer.serving.as_ref().map(|serving| &serving.id) else { return false };
            let stays = peer.target.as_ref().is_none_or(|target| target.id >= *theirs);
            let is_newer = self.me.pin.as_deref() == Some(LATEST) && theirs > current && stays;
            let is_wanted = peer.pin == self.me.pin && (self.target() == Some(theirs) || is_newer);
            !self.me.held.contains(theirs) && self.is_whole(theirs) && (is_wanted || !self.is_whole(current))
        })
    }

    /// The held version that can be freed.
    pub fn spare(&self, current: Option<&CheckpointId>) -> Option<&CheckpointId> {
        let is_full = self.me.held.len() >= MOST_HELD;
        let needs_room = is_full && self.target().is_some_and(|target| !self.me.held.contains(target));
        let all_moved = current.is_some_and(|id| self.in_every_shard(|replica| replica.serves(id)));
        // Until the source has been heard, either version may be the one to stay.
        let others = self.me.held.iter().filter(|&id| self.target().is_some_and(|target| target != id));
        others.filter(|&id| current != Some(id)).find(|id| {
            let is_unused = !self.is_served_by_a_peer(id);
            if needs_room { all_moved || is_unused } else { all_moved && is_unused }
        })
    }
}

#[cfg(test)]
mod tests {
    use embank_api::checkpoint::Checkpoint;
    use embank_api::follow::Version;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const SHARDS: u32 = 3;

    fn version(number: i64) -> Version {
        Version::of(&Checkpoint::pending(jiff::Timestamp::from_second(number).unwrap(), None, None))
    }

    #[derive(Clone)]
    struct Node {
        status: ReplicaStatus,
        current: Option<CheckpointId>,
        loading: Option<CheckpointId>,
    }

    /// One step of a node's loader or of its switcher, with its peers as `nodes` has them.
    fn step(node: &mut Node, peers: &[ReplicaStatus], action: u32, all: &[Version]) {
        let (me, named) =
            (node.status.clone(), |id: &CheckpointId| all.iter().find(|it| it.id == *id).cloned());
        let view = View { shards: SHARDS, own: me.shard..me.shard + 1, me: &me, peers };
        match (action, node.loading.clone()) {
            (0, None) => {
                let next = view.next(&all.last().unwrap().id, None);
                node.status.target = named(next);
                node.loading = (!me.held.contains(next) && me.held.len() < MOST_HELD).then(|| next.clone());
            }
            (0, Some(_)) => node.status.held.extend(node.loading.take()),
            _ => {
                node.current = view.choice(node.current.as_ref()).cloned();
                node.status.serving = node.current.as_ref().filter(|id| !view.is_behind(id)).and_then(named);
                node.status.ready = node.status.serving.is_some();
                node.status.held.retain(|id| Some(id) != view.spare(node.current.as_ref()));
            }
        }
    }

    #[test]
    fn nodes_in_any_order_keep_a_whole_version_and_reach_the_newest() {
        for seed in 0..300 {
            let (mut random, mut all) = (StdRng::seed_from_u64(seed), vec![version(0)]);
            let node = |index| Node {
                status: ReplicaStatus {
                    shard: index % SHARDS,
                    pin: Some(LATEST.into()),
                    ..Default::default()
                },
                current: None,
                loading: None,
            };
            let mut nodes = Vec::from_iter((0..SHARDS * random.random_range(1..3)).map(node));
            let (mut served, checkpoint_chance) = (Vec::new(), random.random_range(0.01..0.9));
            for turn in 0..2500 {
                if turn < 2000 && random.random_bool(checkpoint_chance) {
                    all.push(version(all.len() as i64));
                }
                let index = random.random_range(0..nodes.len());
                let mut peers = Vec::from_iter(nodes.iter().map(|node| node.status.clone()));
                peers.remove(index);
                let action = random.random_range(0..2);
                step(&mut nodes[index], &peers, action, &all);

                let has = |id: &CheckpointId, shard| {
                    nodes.iter().any(|it| it.status.shard == shard && it.status.held.contains(id))
                };
                // A replica that lags may still name an older one, until its own next turn.
                let serving = |node: &Node| node.status.serving.clone().map(|version| version.id);
                let own = serving(&nodes[index]).filter(|_| action > 0);
                for id in nodes.iter().filter_map(serving).max().into_iter().chain(own) {
                    assert!((0..SHARDS).all(|shard| has(&id, shard)), "seed {seed}: {id} isn't whole");
                }
                served.extend(nodes[0].current.clone());
                served.dedup();
            }
            assert!(served.len() > 5, "seed {seed}: new checkpoints kept it from switching");
            for node in &nodes {
                assert_eq!(node.status.serving.as_ref(), all.last(), "seed {seed}");
                assert_eq!(node.status.held.len(), 1, "seed {seed}");
            }
        }
    }
}
