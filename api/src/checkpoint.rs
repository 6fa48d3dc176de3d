//! Checkpoints as the API reports them, and as a bucket stores them.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::manifest::TableIdentity;
use crate::spec::RowLayout;
use crate::{Code, Context, Error, Result, ensure};

/// Stands for the newest complete checkpoint wherever an id or a name is expected.
pub const LATEST: &str = "latest";
pub const MANIFEST_FORMAT: u32 = 1;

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
        let reserved = [LATEST, ".", ".."].contains(&name.as_str());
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
    /// Whether the shards' volumes hold it.
    pub local: bool,
    /// Its manifest in the bucket, once uploaded.
    pub url: Option<String>,
    /// Why it failed.
    pub error: Option<String>,
}

impl Checkpoint {
    /// Turns the state `failed` into an error.
    pub fn unless_failed(self) -> Result<Self> {
        let (id, why) = (&self.id, self.error.as_deref().unwrap_or_default());
        ensure!(self.state != CheckpointState::Failed, Unavailable, "checkpoint {id} failed: {why}");
        Ok(self)
    }
}

/// Finds a checkpoint by its id or name, or the newest complete one for [`LATEST`].
pub fn select<'a>(all: impl IntoIterator<Item = &'a Checkpoint>, wanted: &str) -> Result<&'a Checkpoint> {
    let matches = |checkpoint: &&Checkpoint| match wanted {
        LATEST => checkpoint.state == CheckpointState::Complete,
        _ => checkpoint.id.as_str() == wanted || checkpoint.name.as_deref() == Some(wanted),
    };
    let newest = all.into_iter().filter(matches).max_by_key(|checkpoint| &checkpoint.id);
    newest.ok_or_else(|| Code::NotFound.error(format!("there is no checkpoint {wanted:?}")))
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
    /// The files of each shard, in shard order.
    pub shards: Vec<Vec<StoredFile>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredFile {
    /// Its name in the shard's checkpoint folder.
    pub name: String,
    /// The BLAKE3 hash of its contents, which is its name in the bucket.
    pub hash: String,
    pub bytes: u64,
}

impl CheckpointManifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let manifest: Self = parse_versioned(bytes, MANIFEST_FORMAT)?;
        ensure!(!manifest.shards.is_empty(), Corrupt, "it lists no shards");
        for StoredFile { name, hash, .. } in manifest.shards.iter().flatten() {
            let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric()) && !name.contains(['/', '\0']);
            let hex = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
            ensure!(plain && hex, Corrupt, "it lists a file {name:?} with hash {hash:?}");
        }
        Ok(manifest)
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
