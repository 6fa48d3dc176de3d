//! CEL rules, which let `kubectl apply` refuse the common mistakes at once. The operator still checks
//! the whole spec.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{JSONSchemaProps, ValidationRule};

const ADVICE: &str = "; restore a checkpoint into a new table instead";
pub const FIXED: [&str; 4] = ["dimension", "dtype", "initializer", "optimizer.type"];

pub fn for_table(root: &mut JSONSchemaProps) {
    // A StatefulSet adds 11 characters to its name, in a label of at most 63.
    add(root, "self.metadata.name.size() <= 52", "a table's name may have at most 52 characters");
    add(
        root,
        "self.metadata.name.matches('^[a-z][-a-z0-9]*$')",
        "a table's name must start with a letter and have no dots, since it names a Service",
    );
    for path in FIXED {
        add(field(root, &format!("spec.{path}")), "self == oldSelf", &format!("{path} can't change"));
    }
    resharding(root);
    following(root);
    lifecycle(field(root, "spec"));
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

fn resharding(root: &mut JSONSchemaProps) {
    // Against the count in force, so that the bucket can't be taken from a move. The last line lets the
    // status of a table that has none be written, whatever it says.
    add(
        root,
        "has(self.spec.follow) || has(self.spec.checkpoints.objectStore) \
         || self.spec.shards == (has(oldSelf.status) && has(oldSelf.status.shards) ? oldSelf.status.shards : oldSelf.spec.shards) \
         || self.spec.shards == oldSelf.spec.shards && !has(oldSelf.spec.checkpoints.objectStore)",
        "shards can't change without checkpoints.objectStore, since the rows move by way of a checkpoint in the bucket",
    );
}

fn following(root: &mut JSONSchemaProps) {
    add(
        root,
        "!has(self.spec.follow) || self.metadata.name.size() <= 50",
        "a serving table's name may have at most 50 characters",
    );
    let spec = field(root, "spec");
    add(
        spec,
        "has(self.follow) == has(oldSelf.follow)",
        "follow can't be added or removed; create another table",
    );
    add(spec, "has(self.follow) || self.replicas == 1", "only a table with follow can have replicas");
    add(spec, "has(self.follow) || self.dtype != 'int8'", "only a table with follow can have dtype int8");
    // Each pod has the address of every other in its arguments.
    add(spec, "self.shards * self.replicas <= 1024", "shards times replicas may be 1024 at most");
    for path in ["restoreFrom", "checkpoints.schedule", "expireAfter", "admission"] {
        add(
            spec,
            &format!("!has(self.follow) || !has(self.{path})"),
            &format!("a table with follow can't have {path}, since its rows all come from its source"),
        );
    }
    object_store(field(spec, "follow.objectStore"));
    let pin = field(spec, "follow.checkpoint");
    (pin.min_length, pin.max_length) = (Some(1), Some(128));
}

fn lifecycle(spec: &mut JSONSchemaProps) {
    // The schema's own pattern would be the whole message.
    let period = field(spec, "expireAfter");
    let pattern = period.pattern.take().expect("a period has a pattern");
    period.max_length = Some(32);
    add(
        period,
        &format!("self.matches('{pattern}')"),
        "write a whole number and one unit, such as 30d, 12h or 90s",
    );
    let counts = field(spec, "admission.size");
    size(counts);
    add(counts, "!quantity(string(self)).isLessThan(quantity('16Ki'))", "the size must be at least 16Ki");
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
