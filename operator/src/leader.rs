//! Lets one replica work at a time. An overlap would waste work but harm nothing: every write names
//! the object that it was decided on.

use embank_api::{Code, Context, Result};
use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use tokio::signal::unix::{SignalKind, signal};

const LEASE_SECONDS: u64 = 15;
const RENEW_SECONDS_EARLY: u64 = 7;

/// Waits for the lease, and runs `work` until a signal comes or the lease is lost.
pub async fn lead(
    client: Client,
    lease: &str,
    identity: &str,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).or_code(Code::Internal, "watching for signals")?;
    let namespace = client.default_namespace().to_owned();
    let manager = LeaseManagerBuilder::new(client, lease)
        .with_namespace(namespace)
        .with_identity(identity)
        .with_duration(LEASE_SECONDS)
        .with_grace(RENEW_SECONDS_EARLY);
    let manager = manager.build().await.or_code(Code::Unavailable, format_args!("the lease {lease}"))?;
    let (mut leading, renewal) = manager.watch().await;
    tracing::info!("waiting for the lease {lease}");
    let term = async {
        leading
            .wait_for(|leading| *leading)
            .await
            .map(drop)
            .or_code(Code::Internal, "waiting for the lease")?;
        tracing::info!("leading");
        tokio::select! {
            outcome = work => outcome,
            _ = leading.wait_for(|leading| !leading) => Err(Code::Unavailable.error("another replica took the lease")),
        }
    };
    let outcome = tokio::select! {
        outcome = term => outcome,
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    };
    // Closing the channel gives the lease up.
    drop(leading);
    let _ = renewal.await;
    outcome
}
