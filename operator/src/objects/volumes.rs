//! What a pod mounts.

use embank_api::Result;
use embank_api::plan::Plan;
use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, EphemeralVolumeSource, KeyToPath, PersistentVolumeClaim,
    PersistentVolumeClaimSpec, PersistentVolumeClaimTemplate, SecretVolumeSource, Volume, VolumeMount,
    VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::resources::whole_mebibytes;
use super::secrets::{TLS_FILES, TOKENS};
use crate::table::Table;

pub const MANIFEST_DIR: &str = "/etc/embank";
pub const TLS_DIR: &str = "/etc/embank-tls";
pub const TOKEN_DIR: &str = "/etc/embank-tokens";
pub const DATA_DIR: &str = "/var/lib/embank";
const SSD_DIR: &str = "/var/cache/embank";

/// Absent when the SSD tier, if there is one, shares the data volume.
pub fn ssd_directory(table: &Table) -> Option<&'static str> {
    ssd_class(table).map(|_| SSD_DIR)
}

fn ssd_class(table: &Table) -> Option<&String> {
    table.spec.caches.ssd.as_ref()?.storage_class_name.as_ref()
}

pub fn of_pod(table: &Table) -> Result<(Vec<Volume>, Vec<VolumeMount>)> {
    let named = |name: &str| Volume { name: name.into(), ..Default::default() };
    // Only these keys, so that the authority's stays out of the pods.
    let secret = |name, keys: [&str; 3]| {
        let items = keys.map(|key| KeyToPath { key: key.into(), path: key.into(), mode: Some(0o440) });
        Some(SecretVolumeSource { secret_name: Some(name), items: Some(items.into()), ..Default::default() })
    };
    let manifest = ConfigMapVolumeSource { name: table.manifest_name(), ..Default::default() };
    let mut volumes = vec![
        (MANIFEST_DIR, Volume { config_map: Some(manifest), ..named("manifest") }),
        (TLS_DIR, Volume { secret: secret(table.tls_secret_name(), TLS_FILES), ..named("tls") }),
        (TOKEN_DIR, Volume { secret: secret(table.tokens_secret_name(), TOKENS), ..named("tokens") }),
    ];
    let plan = Plan::of(&table.spec)?;
    // It goes with its pod: a claim that stayed would tie the shard to one machine, for a mere cache.
    if let Some((class, layout)) = ssd_class(table).zip(plan.ssd) {
        let bytes = plan.versions * layout.file_bytes();
        // The file system takes some of a volume.
        let size = whole_mebibytes(bytes + bytes / 10 + (64 << 20));
        let template = PersistentVolumeClaimTemplate {
            metadata: Some(ObjectMeta { labels: Some(table.labels()), ..Default::default() }),
            spec: claim_spec(size, Some(class.clone())),
        };
        let ephemeral = EphemeralVolumeSource { volume_claim_template: Some(template) };
        volumes.push((SSD_DIR, Volume { ephemeral: Some(ephemeral), ..named("ssd") }));
    }
    let mount = |path: &str, name| VolumeMount { name, mount_path: path.into(), ..Default::default() };
    let mounts = volumes.iter().map(|(path, volume)| mount(path, volume.name.clone()));
    let mounts = mounts.chain([mount(DATA_DIR, table.data_volume_name())]).collect();
    Ok((volumes.into_iter().map(|(_, volume)| volume).collect(), mounts))
}

pub fn data_claim(table: &Table) -> PersistentVolumeClaim {
    let storage = &table.spec.storage;
    PersistentVolumeClaim {
        metadata: ObjectMeta { name: Some(table.data_volume_name()), ..Default::default() },
        spec: Some(claim_spec(Quantity(storage.size.to_string()), storage.storage_class_name.clone())),
        ..Default::default()
    }
}

fn claim_spec(size: Quantity, storage_class_name: Option<String>) -> PersistentVolumeClaimSpec {
    PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".into()]),
        storage_class_name,
        resources: Some(VolumeResourceRequirements {
            requests: Some([("storage".into(), size)].into()),
            limits: None,
        }),
        ..Default::default()
    }
}
