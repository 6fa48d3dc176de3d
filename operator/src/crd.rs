//! The CRD: the spec's own schema, the rules that hold only on Kubernetes, and what `kubectl get` shows.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, JSONSchemaProps, ValidationRule,
};
use kube::CustomResourceExt;

use crate::resource::EmbeddingTable;

const UNCHANGED: &str = "self == oldSelf";

/// As (field, CEL rule, message).
const RULES: &[(&str, &str, &str)] = &[
    // A StatefulSet adds 11 characters to its name, in a label of at most 63.
    ("", "self.metadata.name.size() <= 52", "a table's name may have at most 52 characters"),
    (
        "",
        "self.metadata.name.matches('^[a-z][-a-z0-9]*$')",
        "a table's name must start with a letter and have no dots, since it names a Service",
    ),
    ("spec.dimension", UNCHANGED, "dimension can't change"),
    ("spec.dtype", UNCHANGED, "dtype can't change"),
    ("spec.initializer", UNCHANGED, "initializer can't change"),
    ("spec.optimizer.type", UNCHANGED, "optimizer.type can't change"),
    ("spec.shards", UNCHANGED, "shards can't change; restore a checkpoint into a new table instead"),
    ("spec.storage", UNCHANGED, "storage can't change; restore a checkpoint into a new table instead"),
];

const OBJECT_STORES: [&str; 2] = ["spec.checkpoints.objectStore", "spec.restoreFrom.objectStore"];
const OBJECT_STORE_RULES: [(&str, &str); 2] = [
    ("!self.url.startsWith('file://')", "pods share no folder, so url must be s3://, gs:// or az://"),
    (
        "self.url.startsWith('file://') || has(self.credentialsSecret) != self.ambientCredentials",
        "set either credentialsSecret or ambientCredentials: true",
    ),
];

/// As (name, type, path, shown only with `-o wide`).
const COLUMNS: [(&str, &str, &str, bool); 7] = [
    ("Dimension", "integer", ".spec.dimension", false),
    ("Shards", "integer", ".spec.shards", false),
    ("Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#, false),
    ("Reason", "string", r#".status.conditions[?(@.type=="Ready")].reason"#, false),
    ("Last checkpoint", "date", ".status.lastCheckpoint.createdAt", false),
    ("Age", "date", ".metadata.creationTimestamp", false),
    ("Message", "string", r#".status.conditions[?(@.type=="Ready")].message"#, true),
];

pub fn definition() -> CustomResourceDefinition {
    let mut crd = EmbeddingTable::crd();
    let version = &mut crd.spec.versions[0];
    let columns = COLUMNS.map(|(name, kind, path, wide)| CustomResourceColumnDefinition {
        name: name.into(),
        type_: kind.into(),
        json_path: path.into(),
        priority: wide.then_some(1),
        ..Default::default()
    });
    version.additional_printer_columns = Some(columns.into());
    let schema = version.schema.as_mut().and_then(|schema| schema.open_api_v3_schema.as_mut());
    let schema = schema.expect("the CRD is derived with a schema");
    for (path, rule, message) in RULES {
        add_rule(schema, path, rule, message);
    }
    for path in OBJECT_STORES {
        for (rule, message) in OBJECT_STORE_RULES {
            add_rule(schema, path, rule, message);
        }
    }
    crd
}

fn add_rule(root: &mut JSONSchemaProps, path: &str, rule: &str, message: &str) {
    let field = path.split_terminator('.').fold(root, |parent, name| {
        let child = parent.properties.as_mut().and_then(|fields| fields.get_mut(name));
        child.unwrap_or_else(|| panic!("the schema has no field {path}"))
    });
    let rule = ValidationRule { rule: rule.into(), message: Some(message.into()), ..Default::default() };
    field.x_kubernetes_validations.get_or_insert_default().push(rule);
}

#[cfg(test)]
mod tests {
    use embank_api::manifest;
    use kube::Resource;

    use super::*;

    #[test]
    fn the_resource_is_the_one_that_manifests_name() {
        assert_eq!(EmbeddingTable::api_version(&()), manifest::API_VERSION);
        assert_eq!(EmbeddingTable::kind(&()), manifest::KIND);
    }

    /// The API server skips `oldSelf` rules for a field that is being added or removed.
    #[test]
    fn fixed_fields_are_always_present() {
        let crd = serde_json::json!(definition());
        for (path, ..) in RULES.iter().filter(|(_, rule, _)| *rule == UNCHANGED) {
            let mut parent = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
            for name in path.split('.') {
                let required = parent["required"].as_array().is_some_and(|all| all.contains(&name.into()));
                parent = &parent["properties"][name];
                assert!(required || !parent["default"].is_null(), "{path} can be left out at {name}");
            }
        }
    }
}
