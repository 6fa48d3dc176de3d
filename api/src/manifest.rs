//! `EmbeddingTable` manifests. This is the only module that knows the YAML library.

use std::fmt;

use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::spec::{TableSpec, validate_name};
use crate::{Code, Context, Error, Result, ensure};

pub const API_VERSION: &str = "embank.dev/v1alpha1";
pub const KIND: &str = "EmbeddingTable";
/// The uid of a table that Kubernetes didn't create.
pub const STANDALONE_UID: &str = "standalone";
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;
const MAX_NESTING: usize = 128;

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

/// What a first reading learns of a document. Only a second, typed one keeps the line of an error.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a document with apiVersion, kind, metadata and spec")]
struct Head {
    api_version: Option<String>,
    kind: Option<String>,
    /// `kubectl get` wraps several objects in a list.
    items: Option<Vec<Head>>,
}

impl Head {
    fn is_list(&self) -> bool {
        self.items.is_some() && self.kind.as_ref().is_some_and(|kind| kind.ends_with("List"))
    }

    /// Anything else is read as a table, so that a typo here is an error and not a table left out.
    fn is_foreign(&self) -> bool {
        let (Some(kind), Some(version)) = (&self.kind, &self.api_version) else { return false };
        kind == "EmbeddingCheckpoint" || (kind != KIND && !version.starts_with("embank."))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[expect(dead_code, reason = "reading a field checks it")]
struct Document {
    api_version: ApiVersion,
    kind: Kind,
    metadata: Metadata,
    spec: TableSpec,
    status: Option<IgnoredAny>,
}

#[derive(Deserialize)]
enum ApiVersion {
    #[serde(rename = "embank.dev/v1alpha1")]
    V1Alpha1,
}

#[derive(Deserialize)]
enum Kind {
    EmbeddingTable,
}

/// All that Kubernetes allows is listed, since a misspelt namespace would name another table.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[expect(dead_code, reason = "only the name and namespace matter here")]
struct Metadata {
    /// As a plain string, `null` would be a name.
    #[serde(deserialize_with = "Option::deserialize")]
    name: Option<String>,
    namespace: Option<String>,
    annotations: Option<IgnoredAny>,
    labels: Option<IgnoredAny>,
    creation_timestamp: Option<IgnoredAny>,
    deletion_grace_period_seconds: Option<IgnoredAny>,
    deletion_timestamp: Option<IgnoredAny>,
    finalizers: Option<IgnoredAny>,
    generate_name: Option<IgnoredAny>,
    generation: Option<IgnoredAny>,
    managed_fields: Option<IgnoredAny>,
    owner_references: Option<IgnoredAny>,
    resource_version: Option<IgnoredAny>,
    self_link: Option<IgnoredAny>,
    uid: Option<IgnoredAny>,
}

/// Reads the tables of the document that a head describes.
impl<'de> DeserializeSeed<'de> for &Head {
    type Value = Vec<Document>;

    fn deserialize<D: Deserializer<'de>>(self, document: D) -> Result<Self::Value, D::Error> {
        match &self.items {
            Some(items) if self.is_list() => document.deserialize_map(Items(items)),
            _ if self.is_foreign() => IgnoredAny::deserialize(document).map(|_| Vec::new()),
            _ => Ok(vec![Document::deserialize(document)?]),
        }
    }
}

/// Reads the tables of a list, or of its `items`.
#[derive(Clone, Copy)]
struct Items<'a>(&'a [Head]);

impl<'de> DeserializeSeed<'de> for Items<'_> {
    type Value = Vec<Document>;

    fn deserialize<D: Deserializer<'de>>(self, items: D) -> Result<Self::Value, D::Error> {
        items.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Items<'_> {
    type Value = Vec<Document>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut tables = Vec::new();
        while let Some(key) = list.next_key::<String>()? {
            match key.as_str() {
                "items" => tables = list.next_value_seed(self)?,
                _ => list.next_value().map(|IgnoredAny| ())?,
            }
        }
        Ok(tables)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut tables = Vec::new();
        for head in self.0 {
            tables.extend(items.next_element_seed(head)?.into_iter().flatten());
        }
        Ok(tables)
    }
}

fn invalid(error: serde_yaml::Error) -> Error {
    // The library leaves out a position at the very start.
    let at_start = error.location().is_some_and(|at| (at.line(), at.column()) == (1, 1));
    let place = if at_start { " at line 1 column 1" } else { "" };
    Code::InvalidConfig.error(format!("invalid manifest: {error}{place}"))
}

/// The library's time grows with the square of the depth. Brackets in strings count too.
fn check_nesting(text: &str) -> Result<()> {
    let mut depth = 0_usize;
    for (number, line) in (1..).zip(text.lines()) {
        for byte in line.bytes() {
            depth = (depth + usize::from(b"[{".contains(&byte))).saturating_sub(b"]}".contains(&byte).into());
            ensure!(
                depth <= MAX_NESTING,
                InvalidConfig,
                "brackets nest over {MAX_NESTING} deep at line {number}"
            );
        }
    }
    Ok(())
}

/// Reads and validates the tables in a YAML or JSON manifest. Documents of other API groups, such
/// as a Secret in the same file, are passed over.
pub fn parse(text: &str) -> Result<Vec<TableDefinition>> {
    ensure!(text.len() <= MAX_MANIFEST_BYTES, InvalidConfig, "a manifest may be at most 4 MiB");
    check_nesting(text)?;
    // Files that were joined with `cat` have a byte order mark each.
    let text = &text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
    let documents = || serde_yaml::Deserializer::from_str(text);
    let mut tables = Vec::new();
    for (head, body) in documents().zip(documents()) {
        let head = Option::<Head>::deserialize(head).map_err(invalid)?;
        let found = head.as_ref().map(|head| head.deserialize(body)).transpose();
        for Document { metadata, spec, .. } in found.map_err(invalid)?.unwrap_or_default() {
            let namespace = metadata.namespace.unwrap_or_else(|| "default".into());
            let identity = TableIdentity {
                namespace,
                name: metadata.name.unwrap_or_default(),
                uid: STANDALONE_UID.into(),
            };
            identity.validate()?;
            spec.validate().map_err(|error| error.within(format_args!("table {}", identity.name)))?;
            tables.push(TableDefinition { identity, spec });
        }
    }
    ensure!(!tables.is_empty(), InvalidConfig, "the manifest holds no document of kind {KIND}");
    Ok(tables)
}

pub fn to_yaml(value: &impl Serialize) -> Result<String> {
    serde_yaml::to_string(value).or_code(Code::Internal, "writing YAML")
}
