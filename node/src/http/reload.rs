//! Files that are renewed while a node runs: certificates and tokens.

use std::path::PathBuf;
use std::time::Duration;

use embank_api::{Code, Context, Result};

const PERIOD: Duration = Duration::from_secs(1);

pub struct Files<const N: usize>(pub [PathBuf; N]);

impl<const N: usize> Files<N> {
    /// Reads them rather than their times, since Kubernetes swaps a link to their folder.
    pub async fn read(&self) -> Result<[Vec<u8>; N]> {
        let mut contents = [const { Vec::new() }; N];
        for (path, bytes) in self.0.iter().zip(&mut contents) {
            *bytes = tokio::fs::read(path).await.or_code(Code::InvalidConfig, path.display())?;
        }
        Ok(contents)
    }

    /// Hands `take` the contents whenever they differ from `known`. Contents that it refuses, such
    /// as a certificate whose key is still being written, leave the last good ones in use.
    pub async fn follow<F>(self, what: &str, known: [Vec<u8>; N], take: impl Fn([Vec<u8>; N]) -> F)
    where
        F: Future<Output = Result<()>>,
    {
        let mut known = Ok(known);
        loop {
            tokio::time::sleep(PERIOD).await;
            let found = self.read().await;
            if found != known {
                known = found.clone();
                let taken = match found {
                    Ok(contents) => take(contents).await,
                    Err(error) => Err(error),
                };
                match taken {
                    Ok(()) => tracing::info!("reloaded the {what}"),
                    Err(error) => tracing::warn!("keeping the old {what}: {error}"),
                }
            }
        }
    }
}
