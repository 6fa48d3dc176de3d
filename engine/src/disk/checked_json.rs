//! Stored JSON with a `checksum` field, where a changed digit would otherwise pass for the truth.

use embank_api::checkpoint::parse_versioned;
use embank_api::{Code, Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const FIELD: &str = "checksum";

/// BLAKE3 of the other fields as compact JSON with sorted keys.
fn checksum(fields: &Map<String, Value>) -> Value {
    let mut whole = Value::Object(fields.clone());
    whole.sort_all_objects();
    blake3::hash(whole.to_string().as_bytes()).to_string().into()
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let Value::Object(mut fields) = serde_json::to_value(value).or_code(Code::Internal, "writing JSON")?
    else {
        return Err(Code::Internal.error("only an object can hold a checksum"));
    };
    fields.insert(FIELD.into(), checksum(&fields));
    serde_json::to_vec_pretty(&fields).or_code(Code::Internal, "writing JSON")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8], format: u32) -> Result<T> {
    let mut fields: Map<String, Value> = parse_versioned(bytes, format)?;
    ensure!(fields.remove(FIELD) == Some(checksum(&fields)), Corrupt, "it fails its checksum");
    serde_json::from_value(Value::Object(fields)).or_code(Code::Corrupt, "invalid JSON")
}
