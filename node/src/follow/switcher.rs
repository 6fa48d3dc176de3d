//! Watches the pin and the peers, switches versions, and retires the old. It never waits for the bucket.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use embank_api::follow::ReplicaStatus;
use embank_api::{Code, Context, Result, ensure};
use tokio::task::block_in_place;

use super::Shared;

const SWITCHING_PAUSE: Duration = Duration::from_millis(200);
const SETTLED_PAUSE: Duration = Duration::from_secs(1);

pub fn read_pin(path: &Path) -> Result<String> {
    let place = format!("the pin file {}", path.display());
    let text = block_in_place(|| std::fs::read_to_string(path)).or_code(Code::InvalidConfig, &place)?;
    let text = text.trim_start_matches('\u{feff}');
    let is_one_line = text.trim().lines().count() == 1;
    ensure!(is_one_line, InvalidConfig, "{place} must hold one line: latest, or a checkpoint");
    Ok(text.trim().into())
}

pub async fn run(shared: Arc<Shared>, pin_file: Option<PathBuf>) {
    // Once settled, only the replicas of the same shard are asked, so that a large table stays quiet.
    let mut is_settled = false;
    loop {
        if let Some(path) = &pin_file {
            take_pin(&shared, read_pin(path));
        }
        let mut peers = shared.peers.statuses(!is_settled).await;
        let me = shared.versions.read().status();
        if is_settled && !are_settled(&me, &peers) {
            (peers, is_settled) = (shared.peers.statuses(true).await, false);
        }
        if !is_settled {
            decide(&shared, &peers);
            let me = shared.versions.read().status();
            is_settled = are_settled(&me, peers.iter().filter(|peer| shared.peers.own.contains(&peer.shard)));
        }
        // One that holds nothing has nothing to decide until the loader says so.
        let pause = if is_settled || me.held.is_empty() { SETTLED_PAUSE } else { SWITCHING_PAUSE };
        let _ = tokio::time::timeout(pause, shared.to_switcher.notified()).await;
    }
}

fn are_settled<'a>(me: &ReplicaStatus, siblings: impl IntoIterator<Item = &'a ReplicaStatus>) -> bool {
    let agrees = |sibling: &ReplicaStatus| !sibling.ready || sibling.serving == me.serving;
    me.ready && me.held.len() == 1 && siblings.into_iter().all(agrees)
}

/// A file that can't be used leaves the pin as it was.
fn take_pin(shared: &Shared, read: Result<String>) {
    let mut versions = shared.versions.write();
    versions.pin_error = read.as_ref().err().cloned();
    if let Some(pin) = read.ok().filter(|pin| *pin != versions.pin) {
        tracing::info!("table {} is to serve {pin}", shared.name());
        versions.set_pin(pin);
        shared.to_loader.notify_one();
    }
}

fn decide(shared: &Shared, peers: &[ReplicaStatus]) {
    let (me, before) = {
        let versions = shared.versions.read();
        (versions.status(), versions.current.clone())
    };
    let view = shared.view(&me, peers);
    let current = view.choice(before.as_ref()).cloned();
    let switch = current.as_ref().filter(|_| current != before);
    if let Some(id) = switch {
        if block_in_place(|| embank_engine::fail_point(format_args!("switch to {id}"))).is_err() {
            return;
        }
        tracing::info!("table {} serves version {id}", shared.name());
    }
    let mut versions = shared.versions.write();
    versions.switches += u64::from(switch.is_some() && before.is_some());
    versions.is_behind = current.as_ref().is_some_and(|id| view.is_behind(id));
    versions.current = current;
    // Not in the turn of the switch, so that lookups under way can still ask for the old version.
    if versions.current == before
        && versions.target == me.target
        && let Some(spare) = view.spare(before.as_ref())
    {
        versions.retire(spare);
        shared.to_loader.notify_one();
    }
}
