//! `<table>-tls` holds the private keys. `<table>-auth` holds what clients need, and no key.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use crate::credentials::Certificates;
use crate::table::Table;

pub const CA_CERTIFICATE: &str = "ca.crt";
pub const SERVER_CERTIFICATE: &str = "tls.crt";
pub const SERVER_KEY: &str = "tls.key";
const CA_KEY: &str = "ca.key";
pub const ADMIN_TOKEN: &str = "adminToken";
pub const WRITE_TOKEN: &str = "writeToken";
pub const READ_TOKEN: &str = "readToken";

pub fn tls(table: &Table, certificates: Certificates) -> Secret {
    let entries = [
        (CA_CERTIFICATE, certificates.ca_certificate),
        (CA_KEY, certificates.ca_key),
        (SERVER_CERTIFICATE, certificates.server_certificate),
        (SERVER_KEY, certificates.server_key),
    ];
    Secret { type_: Some("kubernetes.io/tls".into()), ..secret(table, table.tls_secret_name(), entries) }
}

/// Keeps every token that `existing` has.
pub fn auth(table: &Table, ca: &str, existing: Option<&Secret>, new_token: impl Fn() -> String) -> Secret {
    let tokens = [ADMIN_TOKEN, WRITE_TOKEN, READ_TOKEN].map(|key| {
        (key, existing.and_then(|secret| text(secret, key)).map_or_else(&new_token, String::from))
    });
    secret(table, table.auth_secret_name(), tokens.into_iter().chain([(CA_CERTIFICATE, ca.into())]))
}

/// An entry, unless it is absent, empty or not text.
pub fn text<'a>(secret: &'a Secret, key: &str) -> Option<&'a str> {
    str::from_utf8(&secret.data.as_ref()?.get(key)?.0).ok().filter(|text| !text.is_empty())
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
    use crate::credentials::new_token;
    use crate::table::tests::table;

    #[test]
    fn tokens_are_distinct_and_made_only_when_missing() {
        let table = table(json!({"dimension": 8}));
        let mut first = auth(&table, "ca", None, new_token);
        let tokens = [ADMIN_TOKEN, WRITE_TOKEN, READ_TOKEN].map(|key| text(&first, key).unwrap());
        assert_eq!(BTreeSet::from(tokens).len(), 3);
        assert_eq!(auth(&table, "ca", Some(&first), new_token), first);

        first.data.as_mut().unwrap().insert(READ_TOKEN.into(), ByteString::default());
        let second = auth(&table, "new ca", Some(&first), || "new token".into());
        assert_eq!(text(&second, ADMIN_TOKEN), text(&first, ADMIN_TOKEN));
        assert_eq!(text(&second, READ_TOKEN), Some("new token"));
        assert_eq!(text(&second, CA_CERTIFICATE), Some("new ca"));
    }
}
