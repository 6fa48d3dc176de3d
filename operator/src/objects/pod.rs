//! The pod of one shard. It meets the `restricted` Pod Security standard.

use embank_api::spec::{ObjectStore, TableSpec};
use embank_api::{Code, Context, DEFAULT_PORT, Result};
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapVolumeSource, Container, ContainerPort, EnvFromSource, EnvVar, EnvVarSource,
    HTTPGetAction, KeyToPath, ObjectFieldSelector, PodSecurityContext, PodSpec, PodTemplateSpec, Probe,
    ResourceRequirements, SeccompProfile, SecretEnvSource, SecretKeySelector, SecretVolumeSource,
    SecurityContext, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::secrets::{ADMIN_TOKEN, CA_CERTIFICATE, READ_TOKEN, SERVER_CERTIFICATE, SERVER_KEY, WRITE_TOKEN};
use super::{manifest, sizing};
use crate::table::Table;

pub const PORT_NAME: &str = "https";
const GPU: &str = "nvidia.com/gpu";
/// The image's user.
const USER: i64 = 65532;
const MANIFEST_DIR: &str = "/etc/embank";
const TLS_DIR: &str = "/etc/embank-tls";
const DATA_DIR: &str = "/var/lib/embank";

#[derive(Clone, clap::Args)]
pub struct NodeImage {
    /// The image that the tables' pods run.
    #[arg(long)]
    image: String,
    /// When the kubelet pulls that image.
    #[arg(long, default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: String,
}

pub fn template(table: &Table, image: &NodeImage, fingerprint: String) -> Result<PodTemplateSpec> {
    let settings = &table.spec.pod;
    // Ours go in last, so that the user's can't detach a pod from its table.
    let mut metadata = settings.metadata.clone().unwrap_or_default();
    metadata.labels.extend(table.labels());
    metadata.annotations.insert("embank.dev/fingerprint".into(), fingerprint);
    let metadata = ObjectMeta {
        labels: Some(metadata.labels),
        annotations: Some(metadata.annotations),
        ..Default::default()
    };
    let spec = PodSpec {
        containers: vec![container(table, image)?],
        volumes: Some(volumes(table)),
        termination_grace_period_seconds: Some(sizing::grace_period_seconds(&table.spec)),
        automount_service_account_token: Some(false),
        // A Service named embank would otherwise set variables such as EMBANK_PORT.
        enable_service_links: Some(false),
        security_context: Some(PodSecurityContext {
            run_as_non_root: Some(true),
            run_as_user: Some(USER),
            run_as_group: Some(USER),
            fs_group: Some(USER),
            fs_group_change_policy: Some("OnRootMismatch".into()),
            seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), ..Default::default() }),
            ..Default::default()
        }),
        service_account_name: settings.service_account_name.clone(),
        node_selector: settings.node_selector.clone(),
        affinity: typed(&settings.affinity, "affinity")?,
        tolerations: typed(&settings.tolerations, "tolerations")?,
        ..Default::default()
    };
    Ok(PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) })
}

fn typed<T: DeserializeOwned>(value: &Option<Value>, field: &str) -> Result<Option<T>> {
    let parsed = value.as_ref().map(T::deserialize).transpose();
    parsed.or_code(Code::InvalidConfig, format_args!("spec.pod.{field}"))
}

fn container(table: &Table, image: &NodeImage) -> Result<Container> {
    let mount = |name: &str, path: &str| VolumeMount {
        name: name.into(),
        mount_path: path.into(),
        ..Default::default()
    };
    Ok(Container {
        name: "node".into(),
        image: Some(image.image.clone()),
        image_pull_policy: Some(image.image_pull_policy.clone()),
        command: Some(vec!["/usr/local/bin/embank".into()]),
        args: Some(arguments(table)),
        env: Some(environment(table)),
        env_from: Some(bucket_keys(&table.spec)),
        ports: Some(vec![ContainerPort {
            name: Some(PORT_NAME.into()),
            container_port: DEFAULT_PORT.into(),
            ..Default::default()
        }]),
        resources: Some(resources(&table.spec)?),
        volume_mounts: Some(vec![
            mount("manifest", MANIFEST_DIR),
            mount("tls", TLS_DIR),
            mount(&table.data_volume_name(), DATA_DIR),
        ]),
        // A node is live while it restores, so a long restore needs no start-up probe.
        liveness_probe: Some(probe("/healthz", 10)),
        readiness_probe: Some(probe("/readyz", 2)),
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
fn arguments(table: &Table) -> Vec<String> {
    let uid = &table.identity.uid;
    let mut arguments = vec![
        "serve".into(),
        "-f".into(),
        format!("{MANIFEST_DIR}/{}", manifest::FILE_NAME),
        format!("--data-dir={DATA_DIR}/{uid}"),
        format!("--created-marker={MANIFEST_DIR}/{}", manifest::CREATED_MARKER),
        format!("--listen=0.0.0.0:{DEFAULT_PORT}"),
        format!("--uid={uid}"),
        "--shard=$(POD_INDEX)".into(),
        format!("--tls-cert={TLS_DIR}/{SERVER_CERTIFICATE}"),
        format!("--tls-key={TLS_DIR}/{SERVER_KEY}"),
        format!("--ca={TLS_DIR}/{CA_CERTIFICATE}"),
    ];
    // One each, since a thousand addresses may exceed Linux's limit on one argument.
    arguments.extend((0..table.spec.shards).map(|shard| format!("--peers={}", table.shard_url(shard))));
    arguments
}

fn environment(table: &Table) -> Vec<EnvVar> {
    let token = |key: &str| EnvVarSource {
        secret_key_ref: Some(SecretKeySelector {
            name: table.auth_secret_name(),
            key: key.into(),
            optional: None,
        }),
        ..Default::default()
    };
    let field_path = "metadata.labels['apps.kubernetes.io/pod-index']".into();
    let pod_index = EnvVarSource {
        field_ref: Some(ObjectFieldSelector { field_path, api_version: Some("v1".into()) }),
        ..Default::default()
    };
    let sources = [
        ("POD_INDEX", pod_index),
        ("EMBANK_TOKEN", token(ADMIN_TOKEN)),
        ("EMBANK_WRITE_TOKEN", token(WRITE_TOKEN)),
        ("EMBANK_READ_TOKEN", token(READ_TOKEN)),
    ];
    sources.map(|(name, source)| EnvVar { name: name.into(), value: None, value_from: Some(source) }).into()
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
    upload.into_iter().chain(restore).collect()
}

/// Fills in the memory and the GPU, unless `spec.pod.resources` names them.
fn resources(spec: &TableSpec) -> Result<ResourceRequirements> {
    let mut resources: ResourceRequirements = typed(&spec.pod.resources, "resources")?.unwrap_or_default();
    let (requests, limits) =
        (resources.requests.get_or_insert_default(), resources.limits.get_or_insert_default());
    // A limit alone is also the request, and ours might lie above it.
    if !limits.contains_key("memory") {
        requests.entry("memory".into()).or_insert(Quantity(sizing::memory_request(spec).to_string()));
    }
    if spec.caches.gpu.is_some() {
        let count = limits.entry(GPU.into()).or_insert(Quantity("1".into()));
        requests.entry(GPU.into()).or_insert(count.clone());
    }
    Ok(resources)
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
        // Lenient: a shard has no replica to take over, so dropping a busy one helps nobody.
        timeout_seconds: Some(5),
        failure_threshold: Some(6),
        ..Default::default()
    }
}

fn volumes(table: &Table) -> Vec<Volume> {
    let manifest = ConfigMapVolumeSource { name: table.manifest_name(), ..Default::default() };
    // The authority's key stays out of the pods.
    let items = [CA_CERTIFICATE, SERVER_CERTIFICATE, SERVER_KEY].map(|key| KeyToPath {
        key: key.into(),
        path: key.into(),
        mode: Some(0o440),
    });
    let tls = SecretVolumeSource {
        secret_name: Some(table.tls_secret_name()),
        items: Some(items.into()),
        ..Default::default()
    };
    vec![
        Volume { name: "manifest".into(), config_map: Some(manifest), ..Default::default() },
        Volume { name: "tls".into(), secret: Some(tls), ..Default::default() },
    ]
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::table::tests::table;

    pub fn image() -> NodeImage {
        NodeImage { image: "embank:test".into(), image_pull_policy: "Never".into() }
    }

    fn pod(spec: Value) -> Value {
        json!(template(&table(spec), &image(), "print".into()).unwrap())
    }

    fn node(spec: Value) -> Value {
        pod(spec)["spec"]["containers"][0].take()
    }

    #[test]
    fn only_a_gpu_cache_asks_for_a_gpu() {
        assert_eq!(
            node(json!({"dimension": 8}))["resources"],
            json!({"limits": {}, "requests": {"memory": "2Gi"}})
        );
        let with_gpu = node(json!({"dimension": 8, "caches": {"gpu": {"optional": true}}}));
        assert_eq!(with_gpu["resources"]["limits"], json!({GPU: "1"}));
    }

    #[test]
    fn the_users_resources_win() {
        let requests = |resources| {
            node(json!({"dimension": 8, "pod": {"resources": resources}}))["resources"]["requests"].take()
        };
        assert_eq!(requests(json!({"requests": {"cpu": 4}})), json!({"cpu": "4", "memory": "2Gi"}));
        assert_eq!(requests(json!({"requests": {"memory": "9Gi"}})), json!({"memory": "9Gi"}));
        assert_eq!(requests(json!({"limits": {"memory": "1Gi"}})), json!({}));
    }

    #[test]
    fn pod_settings_apply_but_cannot_replace_our_metadata() {
        let settings = json!({
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": GPU, "operator": "Exists"}],
            "affinity": {"podAntiAffinity": {}},
            "serviceAccountName": "uploader",
            "metadata": {
                "labels": {"team": "ads", "embank.dev/table": "other"},
                "annotations": {"embank.dev/fingerprint": "fixed"},
            },
        });
        let pod = pod(json!({"dimension": 8, "pod": settings}));
        for field in ["nodeSelector", "tolerations", "affinity", "serviceAccountName"] {
            assert_eq!(pod["spec"][field], settings[field]);
        }
        assert_eq!(pod["metadata"]["labels"]["team"], "ads");
        assert_eq!(pod["metadata"]["labels"]["embank.dev/table"], "movies");
        assert_eq!(pod["metadata"]["annotations"]["embank.dev/fingerprint"], "print");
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
