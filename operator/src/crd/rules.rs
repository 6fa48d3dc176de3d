//! CEL rules, which let `kubectl apply` refuse the common mistakes at once. The operator still checks
//! the whole spec.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{JSONSchemaProps, ValidationRule};

const ADVICE: &str = "; restore a checkpoint into a new table instead";
/// As (field of the spec, advice).
pub const FIXED: [(&str, &str); 5] =
    [("dimension", ""), ("dtype", ""), ("initializer", ""), ("optimizer.type", ""), ("shards", ADVICE)];

pub fn for_table(root: &mut JSONSchemaProps) {
    // A StatefulSet adds 11 characters to its name, in a label of at most 63.
    add(root, "self.metadata.name.size() <= 52", "a table's name may have at most 52 characters");
    add(
        root,
        "self.metadata.name.matches('^[a-z][-a-z0-9]*$')",
        "a table's name must start with a letter and have no dots, since it names a Service",
    );
    for (path, advice) in FIXED {
        add(field(root, &format!("spec.{path}")), "self == oldSelf", &format!("{path} can't change{advice}"));
    }
    storage(root);
    for tier in ["gpu", "memory", "ssd"] {
        let cache = field(root, &format!("spec.caches.{tier}"));
        add(cache, "!(has(self.size) && has(self.rows))", "set size or rows, not both");
        add(field(cache, "rows"), "self > 0", "a cache must hold at least one row");
        size(field(cache, "size"));
    }
    size(field(root, "spec.caches.store.size"));
    checkpoints(field(root, "spec.checkpoints"));
    object_store(field(root, "spec.restoreFrom.objectStore"));
    let access = field(root, "spec.access");
    for secret in ["tokensSecret", "tlsSecret"] {
        secret_name(field(access, secret));
    }
}

pub fn for_checkpoint(root: &mut JSONSchemaProps) {
    add(root, "self.metadata.name.size() <= 128", "a checkpoint's name may have at most 128 characters");
    add(field(root, "spec"), "self == oldSelf", "the spec can't change; create another EmbeddingCheckpoint");
}

fn storage(root: &mut JSONSchemaProps) {
    size(field(root, "spec.storage.size"));
    field(root, "spec.storage.storageClassName").max_length = Some(253);
    add(
        field(root, "spec.storage"),
        "has(self.storageClassName) == has(oldSelf.storageClassName) \
         && (!has(self.storageClassName) || self.storageClassName == oldSelf.storageClassName)",
        &format!("storageClassName can't change{ADVICE}"),
    );
    // Against the volumes and not the old spec, so that a growth which was refused can be taken back.
    field(root, "status.volumeSize").max_length = Some(32);
    add(
        root,
        "self.spec.storage.size == oldSelf.spec.storage.size || !has(oldSelf.status) || !has(oldSelf.status.volumeSize) \
         || quantity(string(self.spec.storage.size)).compareTo(quantity(oldSelf.status.volumeSize)) >= 0",
        &format!("storage.size can't shrink{ADVICE}"),
    );
}

fn size(schema: &mut JSONSchemaProps) {
    // The API server estimates a rule's cost from the longest text that it could meet.
    schema.max_length = Some(32);
    let rule = "quantity(string(self)).isGreaterThan(quantity('0')) && !quantity(string(self)).isGreaterThan(quantity('8Pi'))";
    add(schema, rule, "a size must be above 0 and at most 8Pi, such as 512Mi or 200G");
}

fn checkpoints(schema: &mut JSONSchemaProps) {
    add(field(schema, "keep"), "self > 0", "keep must be at least 1");
    add(schema, "self.keepLocal > 0 || has(self.objectStore)", "keepLocal can be 0 only with an objectStore");
    object_store(field(schema, "objectStore"));
    let fields = [
        "[0-5]?[0-9]",
        "[01]?[0-9]|2[0-3]",
        "0?[1-9]|[12][0-9]|3[01]",
        "0?[1-9]|1[0-2]|[a-zA-Z]{3}",
        "[0-7]|[a-zA-Z]{3}",
    ];
    let lists = fields.map(|value| {
        let item = format!("([*?]|({value})(-({value}))?)(/[0-9]+)?");
        format!("{item}(,{item})*")
    });
    let schedule = field(schema, "schedule");
    schedule.max_length = Some(256);
    add(
        schedule,
        &format!("self.trim().matches('^(@[a-z]+|{})$')", lists.join(" +")),
        "a schedule has five fields, as in '0 3 * * *': minute, hour, day, month and weekday",
    );
}

fn object_store(schema: &mut JSONSchemaProps) {
    add(
        schema,
        "has(self.credentialsSecret) != self.ambientCredentials",
        "set either credentialsSecret or ambientCredentials: true",
    );
    add(
        schema,
        "self.allowHttp || !has(self.endpoint) || !self.endpoint.startsWith('http://')",
        "the endpoint has no TLS; set allowHttp: true to use it",
    );
    add(
        field(schema, "url"),
        "self.matches('^(s3|gs|az)://.')",
        "pods share no folder, so url must be s3://, gs:// or az:// and a bucket",
    );
    // The spec is copied into a ConfigMap.
    for address in ["url", "endpoint"] {
        field(schema, address).max_length = Some(2048);
        add(
            field(schema, address),
            "!self.matches('^[^/]*//[^/]*@')",
            "keys belong in credentialsSecret, not in a URL",
        );
    }
    secret_name(field(schema, "credentialsSecret"));
}

fn secret_name(schema: &mut JSONSchemaProps) {
    schema.max_length = Some(253);
    add(
        schema,
        "self.matches('^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$')",
        "this must be the name of a Secret in the table's namespace",
    );
}

fn field<'a>(root: &'a mut JSONSchemaProps, path: &str) -> &'a mut JSONSchemaProps {
    path.split('.').fold(root, |parent, name| {
        let child = parent.properties.as_mut().and_then(|fields| fields.get_mut(name));
        child.unwrap_or_else(|| panic!("the schema has no field {path}"))
    })
}

fn add(schema: &mut JSONSchemaProps, rule: &str, message: &str) {
    let rule = ValidationRule { rule: rule.into(), message: Some(message.into()), ..Default::default() };
    schema.x_kubernetes_validations.get_or_insert_default().push(rule);
}
