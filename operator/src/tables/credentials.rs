//! Makes the Secrets that are ours, and checks those that the user brings.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::Children;
use crate::certificates::Certificate;
use crate::objects::secrets::{self, CA_CERTIFICATE, CA_KEY, SERVER_CERTIFICATE, TLS_FILES, TOKENS};
use crate::problem::{Halt, Problem, Reason};
use crate::table::PodSet;

pub struct Credentials {
    /// What a node reads only when it starts. It follows certificates and clients' tokens by itself.
    pub read_at_start: Value,
    pub warning: Option<Problem>,
}

pub async fn ensure(children: &Children<'_>, now: Timestamp) -> Result<Credentials, Halt> {
    let Children { cluster, table } = *children;
    let spec = &table.spec;
    let stores = [
        ("checkpoints", spec.checkpoints.object_store.as_ref()),
        ("follow", spec.follow.as_ref().map(|source| &source.object_store)),
    ];
    let mut bucket_keys = Vec::new();
    for (field, store) in stores {
        if let Some(name) = store.and_then(|store| store.credentials_secret.as_ref()) {
            let field = format!("{field}.objectStore.credentialsSecret");
            bucket_keys.push(brought(children, name, &field, &[]).await?.data.clone());
        }
    }
    let source = spec.restore_from.as_ref().filter(|_| !table.created);
    if let Some(name) = source.and_then(|source| source.object_store.credentials_secret.as_ref()) {
        brought(children, name, "restoreFrom.objectStore.credentialsSecret", &[]).await?;
    }
    if let Some(name) = &spec.access.tokens_secret {
        brought(children, name, "access.tokensSecret", &TOKENS).await?;
    }

    let (tls, authority, warning) = match &spec.access.tls_secret {
        Some(name) => {
            let tls = brought(children, name, "access.tlsSecret", &TLS_FILES).await?;
            let warning = check_certificate(children, &tls, now)?;
            (tls, CA_CERTIFICATE, warning)
        }
        None => {
            let existing = children.get(&table.tls_secret_name()).await?;
            let certificates = existing.as_deref().map(secrets::certificates).unwrap_or_default();
            let tls = secrets::tls(table, certificates.renewed(table, now)?);
            (cluster.apply(existing, tls).await?, CA_KEY, None)
        }
    };
    if spec.access.tokens_secret != Some(table.auth_secret_name()) {
        let existing = children.get(&table.auth_secret_name()).await?;
        let auth = secrets::auth(table, secrets::text(&tls, CA_CERTIFICATE), existing.as_deref());
        cluster.apply(existing, auth).await?;
    }
    let existing = children.get(&table.peers_secret_name()).await?;
    let peers = cluster.apply(existing.clone(), secrets::peers(table, existing.as_deref())).await?;
    Ok(Credentials {
        read_at_start: json!([peers.data, secrets::text(&tls, authority), bucket_keys]),
        warning,
    })
}

async fn brought(
    children: &Children<'_>,
    name: &str,
    field: &str,
    keys: &[&str],
) -> Result<Arc<Secret>, Halt> {
    let secret = children.cluster.get(children.namespace(), name).await?;
    let missing =
        || Reason::MissingSecret.because(format!("Secret {name}, which spec.{field} names, doesn't exist"));
    let secret = secret.ok_or_else(missing)?;
    match keys.iter().find(|key| secrets::text(&secret, key).is_empty()) {
        Some(key) => Err(Reason::InvalidSecret.because(format!("Secret {name} has no {key}")).into()),
        None => Ok(secret),
    }
}

/// The pods would be ready with any certificate, and then fail to reach each other.
fn check_certificate(children: &Children, tls: &Secret, now: Timestamp) -> Result<Option<Problem>, Problem> {
    let table = children.table;
    let place = format!("{SERVER_CERTIFICATE} of Secret {}", table.tls_secret_name());
    let invalid = |error: embank_api::Error| Reason::InvalidSecret.because(error.within(&place).message);
    let certificate = Certificate::parse(secrets::text(tls, SERVER_CERTIFICATE)).map_err(invalid)?;
    let sets = Vec::from_iter(table.set_names().into_iter().map(|name| table.pod_set(name)));
    let pods = sets.iter().flat_map(PodSet::pod_names);
    let mut hosts = pods.map(|pod| table.pod_host(&pod)).chain([table.service_host()]);
    hosts.try_for_each(|host| certificate.check_names(&host)).map_err(invalid)?;
    if certificate.ends < now {
        return Err(Reason::InvalidSecret.because(format!("{place} expired at {}", certificate.ends)));
    }
    let warning = || Reason::CertificateExpiring.because(format!("{place} expires at {}", certificate.ends));
    Ok(certificate.is_overdue(now).then(warning))
}
