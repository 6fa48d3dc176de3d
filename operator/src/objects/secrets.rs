//! `<table>-auth` holds what clients need, `<table>-tls` the private keys, and `<table>-peers` the token
//! that the shards and the operator use. So the clients' tokens can change without parting the shards.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use crate::certificates::Certificates;
use crate::table::Table;

pub const CA_CERTIFICATE: &str = "ca.crt";
pub const CA_KEY: &str = "ca.key";
pub const SERVER_CERTIFICATE: &str = "tls.crt";
pub const SERVER_KEY: &str = "tls.key";
pub const TLS_FILES: [&str; 3] = [CA_CERTIFICATE, SERVER_CERTIFICATE, SERVER_KEY];
pub const READ_TOKEN: &str = "readToken";
pub const TOKENS: [&str; 3] = ["adminToken", "writeToken", READ_TOKEN];
pub const PEER_TOKEN: &str = "token";

pub fn tls(table: &Table, certificates: Certificates) -> Secret {
    let entries = [
        (CA_CERTIFICATE, certificates.ca_certificate),
        (CA_KEY, certificates.ca_key),
        (SERVER_CERTIFICATE, certificates.server_certificate),
        (SERVER_KEY, certificates.server_key),
    ];
    Secret { type_: Some("kubernetes.io/tls".into()), ..secret(table, table.tls_secret_name(), entries) }
}

pub fn certificates(tls: &Secret) -> Certificates {
    Certificates {
        ca_certificate: text(tls, CA_CERTIFICATE).into(),
        ca_key: text(tls, CA_KEY).into(),
        server_certificate: text(tls, SERVER_CERTIFICATE).into(),
        server_key: text(tls, SERVER_KEY).into(),
    }
}

pub fn auth(table: &Table, ca: &str, existing: Option<&Secret>) -> Secret {
    let keys = TOKENS.into_iter().filter(|_| table.spec.access.tokens_secret.is_none());
    let tokens = keys.map(|key| token(key, existing));
    secret(table, table.auth_secret_name(), tokens.chain([(CA_CERTIFICATE, ca.into())]))
}

pub fn peers(table: &Table, existing: Option<&Secret>) -> Secret {
    secret(table, table.peers_secret_name(), [token(PEER_TOKEN, existing)])
}

fn token(key: &'static str, existing: Option<&Secret>) -> (&'static str, String) {
    match existing.map_or("", |secret| text(secret, key)) {
        "" => (key, rand::random::<[u8; 32]>().map(|byte| format!("{byte:02x}")).concat()),
        kept => (key, kept.into()),
    }
}

/// Empty for an entry that is absent or not text.
pub fn text<'a>(secret: &'a Secret, key: &str) -> &'a str {
    let bytes = secret.data.as_ref().and_then(|data| data.get(key));
    bytes.and_then(|bytes| str::from_utf8(&bytes.0).ok()).unwrap_or_default()
}

fn secret(table: &Table, name: String, entries: impl IntoIterator<Item = (&'static str, String)>) -> Secret {
    let data = entries.into_iter().map(|(key, value)| (key.into(), ByteString(value.into()))).collect();
    Secret { metadata: table.child(name), data: Some(data), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;
    use crate::table::tests::table;

    #[test]
    fn tokens_are_distinct_and_made_only_when_missing() {
        let table = table(json!({"dimension": 8}));
        let mut first = auth(&table, "ca", None);
        assert_eq!(BTreeSet::from(TOKENS.map(|key| text(&first, key))).len(), 3);
        assert_eq!(auth(&table, "ca", Some(&first)), first);

        first.data.as_mut().unwrap().insert(READ_TOKEN.into(), ByteString::default());
        let second = auth(&table, "new ca", Some(&first));
        assert_eq!(text(&second, "adminToken"), text(&first, "adminToken"));
        assert_eq!(text(&second, READ_TOKEN).len(), 64);
        assert_eq!(text(&second, CA_CERTIFICATE), "new ca");
    }
}
