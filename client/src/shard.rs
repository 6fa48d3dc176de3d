use embank_api::checkpoint::CheckpointId;
use embank_api::request::{Lookup, Write};
use embank_api::split::Distinct;
use embank_api::wire::{MAX_BODY_BYTES, Message, SAFETENSORS, VERSION_HEADER, tensors};
use embank_api::{Code, Result, ensure};
use reqwest::Method;

use crate::replicas::Replica;
use crate::route::{Destination, Guards};
use crate::spread::Spread;
use crate::{Call, Node};

/// Smaller replies aren't worth looking for repeats in.
const DEDUPLICATE_FROM_NUMBERS: usize = 1 << 15;
/// A smaller array is quicker to copy whole.
const STREAM_FROM_BYTES: usize = 2 << 20;

/// The data routes of one shard of a table, or of a node that forwards to all of them.
#[derive(Clone)]
pub struct RemoteShard {
    pub node: Node,
    pub table: String,
    /// Makes the node refuse, rather than forward, what isn't its own.
    pub shard: Option<u32>,
    /// The count that `shard` is one of. A table that has since been resharded refuses it.
    pub shards: u32,
    pub dimension: usize,
}

impl RemoteShard {
    fn call(&self, route: &str, epoch: Option<u64>) -> Call<'_> {
        let call = self.node.call(Method::POST, &["v1", "tables", &self.table, route]).epoch(epoch);
        match self.shard {
            Some(shard) => call.of_shard(shard, self.shards),
            None => call,
        }
    }

    fn post(&self, route: &str, message: &Message, epoch: Option<u64>) -> Call<'_> {
        self.call(route, epoch).body(SAFETENSORS, tensors::encode(message, self.dimension).to_vec())
    }

    /// Fills `out`, and gives the version that a serving table named.
    async fn read(
        &self,
        lookup: &Lookup<'_>,
        epoch: Option<u64>,
        version: Option<&CheckpointId>,
        out: &mut [f32],
    ) -> Result<Option<CheckpointId>> {
        let worth_a_look = lookup.bags.is_none() && out.len() >= DEDUPLICATE_FROM_NUMBERS;
        let distinct = worth_a_look.then(|| Distinct::of(&lookup.ids));
        let Some(Distinct { ids, index_of }) =
            distinct.filter(|distinct| distinct.ids.len() * 5 < lookup.ids.len() * 4)
        else {
            return self.fetch(lookup, epoch, version, Spread::new(out, self.dimension, None)).await;
        };
        let fewer = Lookup { missing: lookup.missing, ..Lookup::of(&ids) };
        self.fetch(&fewer, epoch, version, Spread::new(out, self.dimension, Some(index_of))).await
    }

    async fn fetch(
        &self,
        lookup: &Lookup<'_>,
        epoch: Option<u64>,
        version: Option<&CheckpointId>,
        mut out: Spread<'_>,
    ) -> Result<Option<CheckpointId>> {
        let message = Message::of_lookup(lookup);
        self.check_fits(&message)?;
        let call = self.post("lookup", &message, epoch);
        let call =
            version.into_iter().fold(call, |call, id| call.with(|it| it.header(VERSION_HEADER, id.as_str())));
        let mut retries = call.retries();
        loop {
            match self.receive_values(&call, lookup.result_rows(), &mut out).await {
                Err(error) => retries.pause_or_fail(error).await?,
                version => return version,
            }
        }
    }

    async fn receive_values(
        &self,
        call: &Call<'_>,
        rows: usize,
        out: &mut Spread<'_>,
    ) -> Result<Option<CheckpointId>> {
        let (url, dimension) = (self.node.url(), self.dimension);
        let unexpected =
            || Code::Internal.error(format!("{url} didn't answer with {rows} rows of {dimension} numbers"));
        let mut response = call.attempt().await?;
        let version = response.headers().get(VERSION_HEADER);
        let version = version.and_then(|id| id.to_str().ok()?.to_owned().try_into().ok());
        let (mut header, mut filled, bytes) = (Vec::new(), 0, rows * dimension * size_of::<f32>());
        while let Some(chunk) = response.chunk().await.map_err(|error| call.failure(error))? {
            let numbers = tensors::take_header(&mut header, &chunk);
            (filled + numbers.len() <= bytes).then(|| out.write(filled, numbers)).ok_or_else(unexpected)?;
            filled += numbers.len();
        }
        let expected = filled == bytes && tensors::is_values_header(&header, rows, dimension);
        expected.then_some(version).ok_or_else(unexpected)
    }

    /// A node would hang up on a larger body, which looks like a failure worth retrying.
    fn check_fits(&self, message: &Message) -> Result<()> {
        let bytes: usize = tensors::encode(message, self.dimension).pieces().map(<[u8]>::len).sum();
        ensure!(
            bytes <= MAX_BODY_BYTES,
            TooLarge,
            "the request has {bytes} bytes, over 256 MiB; send fewer ids"
        );
        Ok(())
    }
}

impl Destination for RemoteShard {
    fn is_remote(&self) -> bool {
        true
    }

    async fn lookup(&self, lookup: &Lookup<'_>, epoch: Option<u64>, out: &mut [f32]) -> Result<()> {
        self.read(lookup, epoch, None, out).await.map(drop)
    }

    fn check_write(&self, write: &Write) -> Result<()> {
        self.check_fits(&Message::of_write(write, self.dimension))
    }

    async fn write(&self, write: &Write<'_>, guards: Guards<'_>) -> Result<()> {
        let message = Message::of_write(write, self.dimension);
        let body = tensors::encode(&message, self.dimension);
        let call = self.call(&write.kind().to_string(), guards.epoch).retry_key(guards.retry_key);
        let pieces = Vec::from_iter(body.pieces());
        if pieces.iter().any(|piece| piece.len() >= STREAM_FROM_BYTES) {
            return call.send_pieces(SAFETENSORS, &pieces).await;
        }
        call.body(SAFETENSORS, body.to_vec()).send().await.map(drop)
    }

    async fn prefetch(&self, ids: &[i64], epoch: Option<u64>) -> Result<()> {
        let message = Message::of_ids(ids);
        self.check_fits(&message)?;
        self.post("prefetch", &message, epoch).send().await.map(drop)
    }
}

/// Its node must have no patience: a reply that broke off can't be finished from another version.
impl Replica for RemoteShard {
    fn is_remote(&self) -> bool {
        true
    }

    async fn lookup_version(
        &self,
        lookup: &Lookup<'_>,
        version: Option<&CheckpointId>,
        out: &mut [f32],
    ) -> Result<CheckpointId> {
        let named = self.read(lookup, None, version, out).await?;
        let (table, url) = (&self.table, self.node.url());
        named.ok_or_else(|| Code::InvalidConfig.error(format!("table {table} at {url} has no spec.follow")))
    }

    async fn prefetch_served(&self, ids: &[i64]) -> Result<()> {
        self.prefetch(ids, None).await
    }
}
