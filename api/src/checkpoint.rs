//! Checkpoints as the API reports them, and as a bucket stores them.

use std::fmt;
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::key::{Key, shard_range};
use crate::manifest::TableIdentity;
use crate::spec::RowLayout;
use crate::status::Knowledge;
use crate::{Code, Context, Error, Result, ensure};

/// Stands for the newest complete checkpoint wherever an id or a name is expected.
pub const LATEST: &str = "latest";
/// `step=1000` stands for the newest checkpoint of that step.
const STEP_PREFIX: &str = "step=";
pub const MANIFEST_FORMAT: u32 = 1;
/// Files are hashed and stored in pieces of this size. Each is one plain request, so memory is
/// bounded, a retry is cheap, and a killed upload leaves no hidden parts behind.
pub const PIECE_BYTES: u64 = 16 << 20;
const MAX_CHUNK_BYTES: usize = 64 << 20;

/// The UTC time of a checkpoint's request, such as `20270102-113000-123`. Ids sort by age.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CheckpointId(String);

impl CheckpointId {
    pub fn at(time: Timestamp) -> Self {
        Self(time.strftime("%Y%m%d-%H%M%S-%3f").to_string())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Ids become folder and object names, so nothing else may pass for one.
impl TryFrom<String> for CheckpointId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let shape = text.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
        ensure!(shape.eq(*b"00000000-000000-000"), InvalidRequest, "{text:?} is not a checkpoint id");
        Ok(Self(text))
    }
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CheckpointRequest {
    /// The trainer's step, kept with the checkpoint.
    pub step: Option<u64>,
    /// A named checkpoint stays until it is deleted.
    pub name: Option<String>,
}

impl CheckpointRequest {
    pub fn validate(&self) -> Result<()> {
        let Some(name) = &self.name else { return Ok(()) };
        ensure!(
            (1..=128).contains(&name.chars().count()) && !name.contains(char::is_control),
            InvalidRequest,
            "a checkpoint's name must be 1 to 128 printable characters"
        );
        // A URL can't hold "." or ".." as a segment, however it is escaped.
        let reserved = [LATEST, ".", ".."].contains(&name.as_str()) || step_in(name).is_some();
        ensure!(
            !reserved && CheckpointId::try_from(name.clone()).is_err(),
            InvalidRequest,
            "{name:?} can't be a checkpoint's name, since it already has a meaning"
        );
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CheckpointState {
    /// Its contents are fixed, and are being written.
    Pending,
    /// Every shard has written it; the upload is under way.
    Local,
    /// Written and, where the table has a bucket, uploaded.
    Complete,
    /// Its upload is still tried for as long as the shards hold it.
    Failed,
}

impl CheckpointState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Complete | Self::Failed)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub id: CheckpointId,
    pub state: CheckpointState,
    pub name: Option<String>,
    pub step: Option<u64>,
    pub created_at: Timestamp,
    /// Known from `local` on, like `bytes`.
    pub rows: Option<u64>,
    pub bytes: Option<u64>,
    /// What its upload had to send, since the bucket lacked it.
    pub uploaded_bytes: Option<u64>,
    /// Whether the shards' volumes hold it.
    pub local: bool,
    /// Its manifest in the bucket, once uploaded.
    pub url: Option<String>,
    /// Why it failed, or why its upload is being tried again.
    pub error: Option<String>,
}

impl Checkpoint {
    pub fn pending(created_at: Timestamp, name: Option<String>, step: Option<u64>) -> Self {
        Self {
            id: CheckpointId::at(created_at),
            state: CheckpointState::Pending,
            name,
            step,
            created_at,
            rows: None,
            bytes: None,
            uploaded_bytes: None,
            local: false,
            url: None,
            error: None,
        }
    }

    /// Whether the shards or the bucket hold all of it.
    pub fn has_copy(&self) -> bool {
        self.local || self.url.is_some()
    }

    pub fn readable(&self) -> Result<&Self> {
        let (id, state) = (&self.id, self.state);
        ensure!(self.has_copy(), Conflict, "checkpoint {id} is {state}, and there is no whole copy of it");
        Ok(self)
    }

    /// Turns the state `failed` into an error.
    pub fn unless_failed(self) -> Result<Self> {
        let (id, why) = (&self.id, self.error.as_deref().unwrap_or_default());
        ensure!(self.state != CheckpointState::Failed, Unavailable, "checkpoint {id} failed: {why}");
        Ok(self)
    }
}

fn step_in(wanted: &str) -> Option<u64> {
    wanted.strip_prefix(STEP_PREFIX)?.parse().ok()
}

/// Finds a checkpoint by its id, name or step, or the newest complete one for [`LATEST`].
pub fn select<'a>(all: impl IntoIterator<Item = &'a Checkpoint>, wanted: &str) -> Result<&'a Checkpoint> {
    let matches = |checkpoint: &&Checkpoint| match (wanted, step_in(wanted)) {
        (LATEST, _) => checkpoint.state == CheckpointState::Complete,
        (_, Some(step)) => checkpoint.step == Some(step),
        _ => checkpoint.id.as_str() == wanted || checkpoint.name.as_deref() == Some(wanted),
    };
    let best = all.into_iter().filter(matches).max_by_key(|found| (found.has_copy(), &found.id));
    best.ok_or_else(|| Code::NotFound.error(format!("there is no checkpoint {wanted:?}")))
}

/// What has gone wrong since the newest complete checkpoint. The list is oldest first.
pub fn trouble(all: &[Checkpoint]) -> Option<&str> {
    let mut later = all.iter().rev().take_while(|checkpoint| checkpoint.state != CheckpointState::Complete);
    later.find_map(|checkpoint| checkpoint.error.as_deref())
}

/// The answer to a restore in place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    pub checkpoint: Checkpoint,
    /// The table's new epoch.
    pub epoch: u64,
}

/// A checkpoint that was found sound, and how much of it was read back from each place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verified {
    pub checkpoint: Checkpoint,
    pub local_bytes: u64,
    pub bucket_bytes: u64,
}

/// Asks for the next chunk of a checkpoint's rows. They come in the order of their keys, and an
/// empty chunk is the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RowsQuery {
    /// The last id of the chunk before.
    pub after: Option<i64>,
    /// A chunk may have fewer rows, and has 64 MiB at most.
    pub limit: usize,
    /// Whether to give the optimiser's state too.
    pub state: bool,
}

impl Default for RowsQuery {
    fn default() -> Self {
        Self { after: None, limit: 1 << 16, state: false }
    }
}

impl RowsQuery {
    /// Nothing follows the highest key.
    pub fn first_key(&self) -> Option<Key> {
        self.after.map_or(Some(0), |id| Key::of(id).0.checked_add(1)).map(Key)
    }

    /// Those that may hold the next rows, in order.
    pub fn shards_left(&self, shards: u32) -> std::ops::Range<u32> {
        self.first_key().map_or(shards, |key| key.shard(shards))..shards
    }

    fn row_bytes(&self, layout: &RowLayout) -> usize {
        let dimension = layout.dimension as usize;
        let state_len = if self.state { layout.optimizer.state_len(dimension) } else { 0 };
        size_of::<i64>() + (dimension + state_len) * size_of::<f32>()
    }

    pub fn most_rows(&self, layout: &RowLayout) -> Result<usize> {
        ensure!(self.limit > 0, InvalidRequest, "a chunk must have room for at least one row");
        Ok(self.limit.min(MAX_CHUNK_BYTES / self.row_bytes(layout)))
    }

    pub fn most_bytes(&self, layout: &RowLayout) -> Result<usize> {
        Ok(self.most_rows(layout)? * self.row_bytes(layout))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointList {
    /// Oldest first.
    pub checkpoints: Vec<Checkpoint>,
}

/// Written to the bucket last, so a checkpoint is whole exactly when its manifest exists.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointManifest {
    pub format: u32,
    pub table: TableIdentity,
    pub layout: RowLayout,
    pub checkpoint: Checkpoint,
    /// What a shard that lost its volume needs in order to take its place again.
    pub knowledge: Knowledge,
    /// The files of each shard, in shard order.
    pub shards: Vec<Vec<StoredFile>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredFile {
    /// Its name in the shard's checkpoint folder.
    pub name: String,
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    /// The BLAKE3 hash of its contents, which is its name in the bucket.
    pub hash: String,
    pub bytes: u64,
}

impl StoredFile {
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.bytes).sum()
    }

    pub fn total_bytes(files: &[Self]) -> u64 {
        files.iter().map(Self::bytes).sum()
    }

    /// Each piece with its offset in the file.
    pub fn placed_pieces(&self) -> impl Iterator<Item = (u64, &Piece)> {
        self.pieces.iter().scan(0, |end, piece| Some((std::mem::replace(end, *end + piece.bytes), piece)))
    }
}

impl CheckpointManifest {
    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.shards.iter().flatten().flat_map(|file| &file.pieces)
    }

    /// Those of its shards whose keys overlap that shard's, in a table of `shards`.
    pub fn sources(&self, shard: u32, shards: u32) -> RangeInclusive<usize> {
        let (keys, count) = (shard_range(shard, shards), self.shards.len() as u32);
        keys.start().shard(count) as usize..=keys.end().shard(count) as usize
    }

    /// Its names become paths, and its sizes become buffers.
    pub fn validate(&self) -> Result<()> {
        ensure!(!self.shards.is_empty(), Corrupt, "it lists no shards");
        for StoredFile { name, .. } in self.shards.iter().flatten() {
            let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric()) && !name.contains(['/', '\0']);
            ensure!(plain, Corrupt, "it lists a file named {name:?}");
        }
        for Piece { hash, bytes } in self.pieces() {
            let hex = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
            ensure!(hex && *bytes <= PIECE_BYTES, Corrupt, "it lists {bytes} bytes with the hash {hash:?}");
        }
        Ok(())
    }
}

/// Reads stored JSON that has a `format` number, and refuses other versions before anything else.
pub fn parse_versioned<T: serde::de::DeserializeOwned>(bytes: &[u8], supported: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let Version { format } = serde_json::from_slice(bytes).or_code(Code::Corrupt, "invalid JSON")?;
    ensure!(
        format == supported,
        InvalidConfig,
        "it has format version {format}, but this Embank reads version {supported}"
    );
    serde_json::from_slice(bytes).or_code(Code::Corrupt, "invalid JSON")
}
