//! The pod of one node. It meets the `restricted` Pod Security standard.

use embank_api::spec::{ObjectStore, TableSpec};
use embank_api::{DEFAULT_PORT, Result, ensure};
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapKeySelector, Container, ContainerPort, EnvFromSource, EnvVar, EnvVarSource,
    HTTPGetAction, Lifecycle, LifecycleHandler, ObjectFieldSelector, PodSecurityContext, PodSpec,
    PodTemplateSpec, Probe, SeccompProfile, SecretEnvSource, SecretKeySelector, SecurityContext, SleepAction,
    TopologySpreadConstraint,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::secrets::{CA_CERTIFICATE, PEER_TOKEN, SERVER_CERTIFICATE, SERVER_KEY};
use super::volumes::{self, DATA_DIR, MANIFEST_DIR, TLS_DIR, TOKEN_DIR};
use super::{manifest, resources, typed};
use crate::settings::Settings;
use crate::table::{PodSet, Table};

pub const PORT_NAME: &str = "https";
/// The image's user.
const USER: i64 = 65532;
/// For a restore, a recovery or the loading of a `full` cache. Killing one would only start it again.
const LONGEST_START_SECONDS: i32 = 7 * 24 * 3600;
/// For the Service's routes to leave a replica before it stops answering.
const PARTING_SECONDS: i64 = 5;

pub fn pod_template(table: &Table, set: &PodSet, settings: &Settings) -> Result<PodTemplateSpec> {
    let pod = &table.spec.pod;
    // Ours go in last, so that the user's can't detach a pod from its table.
    let mut metadata = pod.metadata.clone().unwrap_or_default();
    metadata.labels.extend(table.labels().into_iter().chain(table.set_selector(set)));
    let metadata = ObjectMeta {
        labels: Some(metadata.labels),
        annotations: Some(metadata.annotations),
        ..Default::default()
    };
    let (volumes, mounts) = volumes::of_pod(table)?;
    let default_seccomp = SeccompProfile { type_: "RuntimeDefault".into(), ..Default::default() };
    let spread = typed(&pod.topology_spread_constraints, "pod.topologySpreadConstraints")?;
    let spec = PodSpec {
        containers: vec![Container { volume_mounts: Some(mounts), ..container(table, set, settings)? }],
        volumes: Some(volumes),
        termination_grace_period_seconds: Some(resources::grace_period_seconds(&table.spec)?),
        // Workload identity doesn't need it: the clouds' webhooks add a token of their own.
        automount_service_account_token: Some(false),
        // A Service named embank would otherwise set variables such as EMBANK_PORT.
        enable_service_links: Some(false),
        security_context: Some(PodSecurityContext {
            run_as_non_root: Some(true),
            run_as_user: Some(USER),
            run_as_group: Some(USER),
            fs_group: Some(USER),
            fs_group_change_policy: Some("OnRootMismatch".into()),
            seccomp_profile: typed(&pod.seccomp_profile, "pod.seccompProfile")?.or(Some(default_seccomp)),
            ..Default::default()
        }),
        service_account_name: pod.service_account_name.clone(),
        priority_class_name: pod.priority_class_name.clone(),
        runtime_class_name: pod.runtime_class_name.clone(),
        node_selector: pod.node_selector.clone(),
        affinity: typed(&pod.affinity, "pod.affinity")?,
        tolerations: typed(&pod.tolerations, "pod.tolerations")?,
        topology_spread_constraints: spread.or_else(|| Some(default_spread(table, set))),
        image_pull_secrets: typed(&pod.image_pull_secrets, "pod.imagePullSecrets")?,
        ..Default::default()
    };
    Ok(PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) })
}

/// Replicas need no word with each other, so they may as well be in different zones.
fn default_spread(table: &Table, set: &PodSet) -> Vec<TopologySpreadConstraint> {
    let keys = ["kubernetes.io/hostname"].into_iter();
    let keys = keys.chain((table.spec.replicas > 1).then_some("topology.kubernetes.io/zone"));
    let over = |key: &str| TopologySpreadConstraint {
        label_selector: Some(table.set_label_selector(set)),
        max_skew: 1,
        topology_key: key.into(),
        when_unsatisfiable: "ScheduleAnyway".into(),
        ..Default::default()
    };
    keys.map(over).collect()
}

fn container(table: &Table, set: &PodSet, settings: &Settings) -> Result<Container> {
    let parting =
        LifecycleHandler { sleep: Some(SleepAction { seconds: PARTING_SECONDS }), ..Default::default() };
    // The API server refuses a sleep that is longer than the time to stop.
    let parts = table.follows && resources::grace_period_seconds(&table.spec)? >= PARTING_SECONDS;
    let readiness = match table.spec.replicas {
        1 => probe("/readyz", 5),
        _ => Probe { failure_threshold: Some(2), ..probe("/readyz", 2) },
    };
    Ok(Container {
        name: "node".into(),
        image: Some(table.spec.pod.image.as_ref().unwrap_or(&settings.image).clone()),
        image_pull_policy: Some(settings.image_pull_policy.clone()),
        command: Some(vec!["/usr/local/bin/embank".into()]),
        args: Some(arguments(table, set, &manifest(table)?.file_name)),
        env: Some(environment(table)?),
        env_from: Some(bucket_keys(&table.spec)),
        ports: Some(vec![ContainerPort {
            name: Some(PORT_NAME.into()),
            container_port: DEFAULT_PORT.into(),
            ..Default::default()
        }]),
        resources: Some(resources::requirements(&table.spec)?),
        startup_probe: Some(Probe { failure_threshold: Some(LONGEST_START_SECONDS), ..probe("/readyz", 1) }),
        liveness_probe: Some(probe("/healthz", 10)),
        readiness_probe: Some(readiness),
        lifecycle: parts.then(|| Lifecycle { pre_stop: Some(parting), ..Default::default() }),
        // Brings a failed node's last line into the table's status.
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
            ..Default::default()
        }),
        ..Default::default()
    })
}

/// The kubelet expands `$(NAME)` here, so nothing of the user's goes in but DNS labels.
fn arguments(table: &Table, set: &PodSet, manifest_file: &str) -> Vec<String> {
    let uid = &table.identity.uid;
    let mut arguments = vec![
        "serve".into(),
        "-f".into(),
        format!("{MANIFEST_DIR}/{manifest_file}"),
        format!("--data-dir={DATA_DIR}/{uid}"),
        format!("--listen=0.0.0.0:{DEFAULT_PORT}"),
        format!("--uid={uid}"),
        "--shard=$(POD_INDEX)".into(),
        "--log-format=json".into(),
        format!("--token-dir={TOKEN_DIR}"),
        format!("--tls-cert={TLS_DIR}/{SERVER_CERTIFICATE}"),
        format!("--tls-key={TLS_DIR}/{SERVER_KEY}"),
        format!("--ca={TLS_DIR}/{CA_CERTIFICATE}"),
    ];
    if let Some(source) = &table.spec.follow {
        arguments.push(manifest::pin_argument(source));
        // One each, since a thousand addresses may exceed Linux's limit on one argument.
        arguments.extend(set.pod_names().map(|pod| format!("--peers={}", table.pod_url(&pod))));
    } else {
        arguments.push(format!("--created-marker={MANIFEST_DIR}/{}", manifest::CREATED_MARKER));
        arguments.push(format!("--peer-pattern={}", table.pod_url(&set.pod_name("{}"))));
    }
    arguments
}

fn environment(table: &Table) -> Result<Vec<EnvVar>> {
    let token = SecretKeySelector { name: table.peers_secret_name(), key: PEER_TOKEN.into(), optional: None };
    let token = EnvVarSource { secret_key_ref: Some(token), ..Default::default() };
    let field_path = "metadata.labels['apps.kubernetes.io/pod-index']".into();
    let pod_index = EnvVarSource {
        field_ref: Some(ObjectFieldSelector { field_path, api_version: Some("v1".into()) }),
        ..Default::default()
    };
    let count = ConfigMapKeySelector {
        name: table.manifest_name(),
        key: manifest::SHARDS_KEY.into(),
        optional: None,
    };
    let count = EnvVarSource { config_map_key_ref: Some(count), ..Default::default() };
    let shards = (!table.follows).then_some(("EMBANK_SHARDS", count));
    let mut variables: Vec<EnvVar> = typed(&table.spec.pod.env, "pod.env")?.unwrap_or_default();
    for (name, source) in [("POD_INDEX", pod_index), ("EMBANK_TOKEN", token)].into_iter().chain(shards) {
        let is_free = variables.iter().all(|variable| variable.name != name);
        ensure!(is_free, InvalidConfig, "spec.pod.env can't set {name}, which is the operator's");
        variables.push(EnvVar { name: name.into(), value: None, value_from: Some(source) });
    }
    Ok(variables)
}

/// The prefixes let the two buckets have different keys.
fn bucket_keys(spec: &TableSpec) -> Vec<EnvFromSource> {
    let keys = |store: &ObjectStore, prefix: &str, optional| {
        Some(EnvFromSource {
            prefix: Some(prefix.into()),
            secret_ref: Some(SecretEnvSource {
                name: store.credentials_secret.clone()?,
                optional: Some(optional),
            }),
            config_map_ref: None,
        })
    };
    let upload =
        spec.checkpoints.object_store.as_ref().and_then(|store| keys(store, "EMBANK_CHECKPOINTS_", false));
    // Optional, since a table that has been restored must still start once this Secret is gone.
    let restore =
        spec.restore_from.as_ref().and_then(|source| keys(&source.object_store, "EMBANK_RESTORE_", true));
    let follow = spec.follow.as_ref().and_then(|source| keys(&source.object_store, "EMBANK_RESTORE_", false));
    [upload, restore, follow].into_iter().flatten().collect()
}

fn probe(path: &str, period_seconds: i32) -> Probe {
    Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String(PORT_NAME.into()),
            scheme: Some("HTTPS".into()),
            ..Default::default()
        }),
        period_seconds: Some(period_seconds),
        // Lenient: with no replica to take over, dropping a busy shard helps nobody.
        timeout_seconds: Some(5),
        failure_threshold: Some(6),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::settings;
    use crate::table::tests::table;

    fn pod(spec: Value) -> Result<Value> {
        let table = table(spec);
        pod_template(&table, &table.pod_set(table.name()), &settings::example())
            .map(|template| json!(template))
    }

    fn node(spec: Value) -> Value {
        pod(spec).unwrap()["spec"]["containers"][0].take()
    }

    #[test]
    fn pod_settings_apply_but_cannot_replace_what_is_ours() {
        let passed_on = json!({
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
            "affinity": {"podAntiAffinity": {}},
            "topologySpreadConstraints": [],
            "serviceAccountName": "uploader",
            "priorityClassName": "high",
            "runtimeClassName": "nvidia",
            "imagePullSecrets": [{"name": "registry"}],
            "terminationGracePeriodSeconds": 7,
        });
        let built = pod(json!({"dimension": 8, "pod": passed_on})).unwrap();
        for (field, value) in passed_on.as_object().unwrap() {
            assert_eq!(built["spec"][field], *value);
        }
        let metadata = json!({"labels": {"team": "ads", "embank.dev/table": "other"}});
        let built = pod(json!({"dimension": 8, "pod": {"metadata": metadata}})).unwrap();
        assert_eq!(built["metadata"]["labels"]["team"], "ads");
        assert_eq!(built["metadata"]["labels"]["embank.dev/table"], "movies");
        assert!(pod(json!({"dimension": 8, "pod": {"env": [{"name": "EMBANK_TOKEN"}]}})).is_err());
    }

    #[test]
    fn each_bucket_gets_its_own_keys() {
        let store = |secret| json!({"url": "s3://bucket", "credentialsSecret": secret});
        let node = node(json!({
            "dimension": 8,
            "checkpoints": {"objectStore": store("new")},
            "restoreFrom": {"objectStore": store("old"), "table": "source"},
        }));
        let expected = json!([
            {"prefix": "EMBANK_CHECKPOINTS_", "secretRef": {"name": "new", "optional": false}},
            {"prefix": "EMBANK_RESTORE_", "secretRef": {"name": "old", "optional": true}},
        ]);
        assert_eq!(node["envFrom"], expected);
    }
}
