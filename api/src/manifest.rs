//! `EmbeddingTable` manifests. This is the only module that knows the YAML library.

use std::fmt;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::spec::{TableSpec, validate_name};
use crate::{Code, Context, Result, ensure};

pub const API_VERSION: &str = "embank.dev/v1alpha1";
pub const KIND: &str = "EmbeddingTable";
/// The uid of a table that Kubernetes didn't create.
pub const STANDALONE_UID: &str = "standalone";
const MAX_MANIFEST_BYTES: usize = 4 << 20;

/// Tells a table from all others, in its data folder and in a bucket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableIdentity {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl TableIdentity {
    pub fn validate(&self) -> Result<()> {
        validate_name("metadata.name", &self.name)?;
        validate_name("metadata.namespace", &self.namespace)?;
        validate_name("the uid", &self.uid)
    }
}

impl fmt::Display for TableIdentity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}/{}", self.namespace, self.name, self.uid)
    }
}

/// One table of a manifest.
#[derive(Clone, Debug, PartialEq)]
pub struct TableDefinition {
    pub identity: TableIdentity,
    pub spec: TableSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    api_version: String,
    kind: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    metadata: Metadata,
    spec: TableSpec,
    #[serde(default, rename = "status")]
    _status: IgnoredAny,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    namespace: Option<String>,
}

/// Reads and validates the tables in a YAML or JSON manifest. Documents of other API groups, such
/// as a Secret in the same file, are passed over.
pub fn parse(text: &str) -> Result<Vec<TableDefinition>> {
    ensure!(text.len() <= MAX_MANIFEST_BYTES, InvalidConfig, "a manifest may be at most 4 MiB");
    let text = text.trim_start_matches('\u{feff}');
    // Each document is read twice, since only a typed read keeps the line of an error.
    let documents = || serde_yaml::Deserializer::from_str(text);
    let mut tables = Vec::new();
    for (head, body) in documents().zip(documents()) {
        let head = Option::<Head>::deserialize(head).or_code(Code::InvalidConfig, "invalid manifest")?;
        let Some(Head { api_version, kind }) = head else { continue };
        if kind != KIND && !api_version.starts_with("embank.dev/") {
            continue;
        }
        ensure!(
            api_version == API_VERSION && kind == KIND,
            InvalidConfig,
            "expected apiVersion {API_VERSION} and kind {KIND}, but found {api_version} and {kind}"
        );
        let Document { metadata, spec, .. } =
            Document::deserialize(body).or_code(Code::InvalidConfig, "invalid manifest")?;
        let namespace = metadata.namespace.unwrap_or_else(|| "default".into());
        let identity = TableIdentity { namespace, name: metadata.name, uid: STANDALONE_UID.into() };
        identity.validate()?;
        spec.validate().map_err(|error| error.within(format_args!("table {}", identity.name)))?;
        tables.push(TableDefinition { identity, spec });
    }
    ensure!(!tables.is_empty(), InvalidConfig, "the manifest holds no document of kind {KIND}");
    Ok(tables)
}

pub fn to_yaml(value: &impl Serialize) -> Result<String> {
    serde_yaml::to_string(value).or_code(Code::Internal, "writing YAML")
}
