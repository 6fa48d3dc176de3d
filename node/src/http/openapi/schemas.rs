//! The JSON schemas of the bodies. Objects are closed, so a field that is missing here fails the tests.

use embank_api::spec::MAX_SHARDS;
use serde_json::{Value, json};

use crate::http::MAX_RETRY_KEY_BYTES;

pub fn named(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn object(required: &[&str], properties: Value) -> Value {
    json!({"type": "object", "required": required, "properties": properties, "additionalProperties": false})
}

/// An object that always has all of its fields.
fn record(properties: Value) -> Value {
    let names = properties.as_object().into_iter().flat_map(|fields| fields.keys().map(String::as_str));
    object(&Vec::from_iter(names), properties.clone())
}

fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

fn or_null(schema: Value) -> Value {
    json!({"anyOf": [schema, {"type": "null"}]})
}

fn text(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

pub fn all() -> Value {
    let groups = [scalars(), rows(), tables(), following(), checkpoints()];
    groups
        .iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(name, schema)| (name, schema.clone()))
        .collect()
}

fn scalars() -> Value {
    json!({
        "Name": {"type": "string", "minLength": 1},
        "Count": {"type": "integer", "minimum": 0},
        "Flag": {"type": "boolean"},
        "Key": {"type": "string", "minLength": 1, "maxLength": MAX_RETRY_KEY_BYTES},
        "Empty": record(json!({})),
        "Health": record(json!({"status": {"const": "ok"}})),
        "Document": {"type": "object"},
        "Problem": record(json!({
            "title": text("The name of the status."),
            "status": named("Count"),
            "code": text("The kind of failure, such as `RolledBack`. These names don't change."),
            "detail": text("What went wrong."),
        })),
    })
}

fn rows() -> Value {
    let (ids, rows) = (list(named("Id")), named("Rows"));
    let with_bags = |required, mut properties: Value| {
        properties["offsets"] = or_null(list(named("Count")));
        properties["offsets"]["description"] = "Where each bag starts, from 0.".into();
        properties["pooling"] = json!({"enum": ["sum", "mean", null]});
        properties["weights"] = or_null(list(json!({"type": "number"})));
        object(required, properties)
    };
    json!({
        "Id": {
            "description": "Any int64. Use a string where your JSON library loses integers above 2^53.",
            "anyOf": [
                {"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX},
                {"type": "string", "pattern": "^[-+]?[0-9]+$"},
            ],
        },
        "Rows": list(list(json!({"type": "number"}))),
        "Tensors": {
            "type": "string",
            "format": "binary",
            "description": "safetensors, with the names of the JSON body. Scalars are strings in its metadata.",
        },
        "Ids": record(json!({"ids": ids})),
        "Values": record(json!({"values": rows})),
        "Put": record(json!({"ids": ids, "values": rows})),
        "Import": object(&["ids", "values"], json!({"ids": ids, "values": rows, "state": or_null(rows.clone())})),
        "Lookup": with_bags(&["ids"], json!({"ids": ids, "missing": {"enum": ["init", "zeros", "error", null]}})),
        "Update": with_bags(&["ids", "gradients"], json!({
            "ids": ids,
            "gradients": rows,
            "learningRate": or_null(json!({"type": "number", "minimum": 0})),
            "step": or_null(named("Count")),
        })),
    })
}

fn tables() -> Value {
    let count = named("Count");
    let device = text("`cpu`, or the name of the GPU in use.");
    json!({
        "TableList": record(json!({"tables": list(named("Table"))})),
        "Table": record(json!({
            "name": named("Name"),
            "spec": {"type": "object", "description": "The spec of the manifest, with its defaults."},
            "epoch": count,
            "rows": count,
            "device": device,
            "caches": named("Caches"),
            "shards": list(named("Shard")),
            "lastCheckpoint": or_null(named("Checkpoint")),
            "epochSince": text("What the table last went back to."),
            "checkpointError": or_null(text("Why the newest checkpoints aren't complete.")),
            "transfers": list(named("Transfer")),
            "resharding": or_null(named("Resharding")),
            "follow": or_null(named("Follow")),
        })),
        "ShardsRequest": record(json!({"shards": {"type": "integer", "minimum": 1, "maximum": MAX_SHARDS}})),
        "ShardCount": record(json!({"shards": count, "resharding": or_null(named("Resharding"))})),
        "Resharding": record(json!({
            "to": count,
            "phase": {"enum": ["waiting", "preparing", "copying", "switching"]},
            "doneBytes": count,
            "totalBytes": count,
            "error": or_null(text("Why the last attempt failed. Another follows by itself.")),
        })),
        "Transfer": record(json!({
            "shard": count,
            "work": {"enum": ["upload", "restore", "verify"]},
            "doneBytes": count,
            "totalBytes": count,
        })),
        "Shard": record(json!({
            "index": count,
            "address": or_null(text("The URL of its node, unless one node runs every shard.")),
            "rows": count,
            "device": device,
            "caches": named("Caches"),
            "store": named("Store"),
            "paths": {"type": "object", "additionalProperties": text("How that part does its IO.")},
        })),
        "Store": record(json!({
            "reads": count,
            "queuedRows": count,
            "stalls": count,
            "stallSeconds": {"type": "number"},
            "expiredRows": count,
            "unadmittedIds": count,
            "journalBytes": count,
            "volumeBytes": count,
            "volumeFreeBytes": count,
        })),
        "Caches": {"type": "object", "description": "By tier.", "additionalProperties": named("Cache")},
        "Cache": record(json!({
            "hits": count,
            "misses": count,
            "evictions": count,
            "rows": count,
            "bytes": count,
            "capacityRows": count,
            "dirtyRows": count,
            "errors": count,
        })),
    })
}

fn following() -> Value {
    let (count, version) = (named("Count"), or_null(named("Version")));
    let error = or_null(text("Why the source can't be followed."));
    json!({
        "Follow": record(json!({
            "version": version,
            "loading": version,
            "error": error,
            "replicas": list(named("Replica")),
        })),
        "Version": record(json!({
            "id": named("Name"),
            "name": or_null(named("Name")),
            "step": or_null(named("Count")),
            "createdAt": {"type": "string", "format": "date-time"},
            "rows": count,
        })),
        "Replica": record(json!({
            "shard": count,
            "replica": count,
            "address": or_null(text("The URL of its node, unless one node runs every shard.")),
            "reachable": named("Flag"),
            "ready": named("Flag"),
            "pin": or_null(text("`latest`, or the checkpoint that it is pinned to.")),
            "serving": version,
            "target": version,
            "held": list(named("Name")),
            "doneBytes": count,
            "totalBytes": count,
            "error": error,
        })),
    })
}

fn checkpoints() -> Value {
    let count = or_null(named("Count"));
    let name = or_null(json!({"type": "string", "minLength": 1, "maxLength": 128}));
    json!({
        "CheckpointRequest": object(&[], json!({"step": count, "name": name})),
        "CheckpointList": record(json!({"checkpoints": list(named("Checkpoint"))})),
        "Restored": record(json!({"checkpoint": named("Checkpoint"), "epoch": named("Count")})),
        "Verified": record(json!({
            "checkpoint": named("Checkpoint"),
            "localBytes": named("Count"),
            "bucketBytes": named("Count"),
        })),
        "Checkpoint": record(json!({
            "id": named("Name"),
            "state": {"enum": ["pending", "local", "complete", "failed"]},
            "name": name,
            "step": count,
            "createdAt": {"type": "string", "format": "date-time"},
            "rows": count,
            "bytes": count,
            "uploadedBytes": count,
            "local": {"type": "boolean", "description": "Whether the shards' volumes hold it."},
            "url": or_null(text("Its manifest in the bucket.")),
            "error": or_null(text("Why it failed, or why its upload is being tried again.")),
        })),
    })
}
