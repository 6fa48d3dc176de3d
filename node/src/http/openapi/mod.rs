//! `GET /openapi.json`. The tests hold this document against a running node, both ways.

use axum::Json;
use embank_api::wire::{JSON, PROBLEM, SAFETENSORS};
use serde_json::{Map, Value, json};

use super::access::Role;

mod schemas;

use schemas::named;

pub(super) async fn serve() -> Json<Value> {
    let mut paths = Map::new();
    for operation in operations() {
        paths.entry(&operation.path).or_insert(json!({}))[operation.method] = operation.describe();
    }
    Json(json!({
        "openapi": "3.1.0",
        "info": {"title": "Embank", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas::all(),
        },
    }))
}

fn operations() -> Vec<Operation> {
    use Role::{Admin, Read, Write};
    let data = |role, id, summary, request, reply| {
        let content =
            |schema| json!({JSON: {"schema": named(schema)}, SAFETENSORS: {"schema": named("Tensors")}});
        let operation = Operation::new("post", &format!("/v1/tables/{{table}}/{id}"), id, summary)
            .needs(role)
            .with(SHARD)
            .with(SHARDS);
        let operation = if role == Write { operation.with(RETRY_KEY) } else { operation };
        Operation { request: Some(json!({"required": true, "content": content(request)})), ..operation }
            .answers(200, "Done. The reply has the request's format.", content(reply))
    };
    let get = |path, id, summary, reply| {
        Operation::new("get", path, id, summary).answers(200, "Done.", as_json(reply))
    };
    let (list, one) = ("/v1/tables/{table}/checkpoints", "/v1/tables/{table}/checkpoints/{checkpoint}");
    let shards = "/v1/tables/{table}/shards";
    vec![
        get("/healthz", "health", "Answers once the node listens", "Health"),
        get("/readyz", "readiness", "Answers 200 once the node's shards are open", "Health"),
        get("/openapi.json", "openApi", "This document", "Document"),
        Operation::new("get", "/metrics", "metrics", "This node's metrics, for Prometheus")
            .needs(Read)
            .answers(200, "Done.", json!({"application/openmetrics-text": {"schema": {"type": "string"}}})),
        get("/v1/tables", "listTables", "The status of every table", "TableList").needs(Read),
        get("/v1/tables/{table}", "getTable", "A table's spec, shards and caches", "Table").needs(Read),
        get(shards, "getShards", "The number of shards, and any move under way", "ShardCount").needs(Read),
        Operation {
            request: Some(json!({"required": true, "content": as_json("ShardsRequest")})),
            ..Operation::new("put", shards, "setShards", "Starts a move to another number of shards")
        }
        .needs(Admin)
        .answers(200, "The move goes on in the background.", as_json("ShardCount")),
        data(Read, "lookup", "Reads rows, or pools them by bag", "Lookup", "Values")
            .with(VERSION)
            .names_version(),
        data(Read, "prefetch", "Starts loading rows into the caches", "Ids", "Empty"),
        data(Write, "put", "Sets rows, and resets their optimiser state", "Put", "Empty"),
        data(Write, "import", "Sets many rows, past the caches", "Import", "Empty"),
        data(Write, "update", "Takes one optimiser step for each id", "Update", "Empty"),
        data(Write, "delete", "Removes rows", "Ids", "Empty"),
        get(list, "listCheckpoints", "A table's checkpoints, oldest first", "CheckpointList").needs(Read),
        Operation {
            request: Some(json!({"content": as_json("CheckpointRequest")})),
            ..Operation::new("post", list, "createCheckpoint", "Takes a checkpoint")
        }
        .needs(Write)
        .with(RETRY_KEY)
        .with(WAIT)
        .answers(202, "Its contents are fixed.", as_json("Checkpoint"))
        .answers(200, "With `wait`: it is complete, or has failed.", as_json("Checkpoint")),
        get(one, "getCheckpoint", "One checkpoint", "Checkpoint").needs(Read),
        Operation::new(
            "post",
            &format!("{one}/restore"),
            "restoreCheckpoint",
            "Takes the table back to a checkpoint",
        )
        .needs(Admin)
        .with(RETRY_KEY)
        .answers(200, "Every shard serves it.", as_json("Restored")),
        Operation::new(
            "post",
            &format!("{one}/verify"),
            "verifyCheckpoint",
            "Reads back every copy of a checkpoint",
        )
        .needs(Admin)
        .answers(200, "It is whole.", as_json("Verified")),
        Operation::new(
            "get",
            &format!("{one}/rows"),
            "readCheckpoint",
            "Reads a page of a checkpoint's rows",
        )
        .needs(Read)
        .with(("query", "after", "Id", "The last id of the page before."))
        .with(("query", "limit", "Count", "The most rows to give."))
        .with(("query", "state", "Flag", "Give the optimiser's state too."))
        .answers(200, "No `ids` means the end.", json!({SAFETENSORS: {"schema": named("Tensors")}})),
        Operation::new(
            "delete",
            one,
            "deleteCheckpoint",
            "Removes a checkpoint from the volumes and the bucket",
        )
        .needs(Admin)
        .answers(204, "Done.", json!({})),
    ]
}

fn as_json(schema: &str) -> Value {
    json!({JSON: {"schema": named(schema)}})
}

/// As (place, name, schema, description).
type Parameter = (&'static str, &'static str, &'static str, &'static str);

const TABLE: Parameter = ("path", "table", "Name", "The table's name.");
const CHECKPOINT: Parameter =
    ("path", "checkpoint", "Name", "A checkpoint's id or name, `step=N`, or `latest`.");
const EPOCH: Parameter =
    ("header", "Embank-Epoch", "Count", "From an earlier reply. After a rollback, the answer is 409.");
const SHARD: Parameter =
    ("header", "Embank-Shard", "Count", "Refuse ids of other shards, instead of forwarding.");
const SHARDS: Parameter =
    ("header", "Embank-Shards", "Count", "Refuse the request if the table has another number of shards.");
const VERSION: Parameter =
    ("header", "Embank-Version", "Name", "The id of the checkpoint that a serving table answers from.");
const RETRY_KEY: Parameter =
    ("header", "Idempotency-Key", "Key", "A request that repeats one isn't applied again.");
const WAIT: Parameter = ("query", "wait", "Flag", "Answer only once the checkpoint has ended.");

struct Operation {
    method: &'static str,
    path: String,
    id: &'static str,
    summary: &'static str,
    role: Option<Role>,
    parameters: Vec<Parameter>,
    request: Option<Value>,
    responses: Map<String, Value>,
}

impl Operation {
    fn new(method: &'static str, path: &str, id: &'static str, summary: &'static str) -> Self {
        let has_table = path.contains("{table}");
        // A move is asked after while no shard is open, and so no epoch is known.
        let has_epoch = has_table && !path.ends_with("/shards");
        let implied = [(has_table, TABLE), (has_epoch, EPOCH), (path.contains("{checkpoint}"), CHECKPOINT)];
        let parameters = implied.into_iter().filter(|found| found.0).map(|found| found.1).collect();
        Self {
            method,
            path: path.into(),
            id,
            summary,
            role: None,
            parameters,
            request: None,
            responses: Map::new(),
        }
    }

    fn needs(self, role: Role) -> Self {
        Self { role: Some(role), ..self }
    }

    fn with(mut self, parameter: Parameter) -> Self {
        self.parameters.push(parameter);
        self
    }

    fn answers(mut self, status: u16, description: &str, content: Value) -> Self {
        let mut response = json!({"description": description, "content": content});
        if self.parameters.contains(&EPOCH) {
            response["headers"] = json!({EPOCH.1: {"required": true, "schema": named(EPOCH.2)}});
        }
        self.responses.insert(status.to_string(), response);
        self
    }

    fn names_version(mut self) -> Self {
        self.responses["200"]["headers"][VERSION.1] =
            json!({"description": VERSION.3, "schema": named(VERSION.2)});
        self
    }

    fn describe(&self) -> Value {
        let parameters = self.parameters.iter().map(|&(place, name, schema, description)| {
            json!({"in": place, "name": name, "required": place == "path", "schema": named(schema), "description": description})
        });
        let mut operation = json!({
            "operationId": self.id,
            "summary": self.summary,
            "parameters": Vec::from_iter(parameters),
            "security": Vec::from_iter(self.role.map(|role| json!({"token": [role.to_string()]}))),
            "responses": self.responses,
        });
        if let Some(request) = &self.request {
            operation["requestBody"] = request.clone();
        }
        for (statuses, description) in [
            ("4XX", "Correct the request. After 429, send it again with the same key."),
            ("5XX", "After 503, send it again with the same key."),
        ] {
            let content = json!({PROBLEM: {"schema": named("Problem")}});
            operation["responses"][statuses] = json!({"description": description, "content": content});
        }
        operation
    }
}
