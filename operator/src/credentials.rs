//! A table's certificates and tokens. They are made once, and from then on read from its Secrets.

use embank_api::{Code, Context, Result};
use k8s_openapi::jiff::civil::Date;
use k8s_openapi::jiff::{Timestamp, ToSpan, tz::TimeZone};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};

use crate::table::Table;

/// Nothing renews a certificate, so it has to outlast the table.
const VALID_DAYS: i32 = 3650;

/// In PEM.
pub struct Certificates {
    pub ca_certificate: String,
    pub ca_key: String,
    pub server_certificate: String,
    pub server_key: String,
}

/// Each table is its own authority, so that no table can pose as another.
pub fn issue_certificates(table: &Table, now: Timestamp) -> Result<Certificates> {
    issue(table, now.to_zoned(TimeZone::UTC).date()).or_code(Code::Internal, "issuing a certificate")
}

fn issue(table: &Table, today: Date) -> Result<Certificates, rcgen::Error> {
    let mut ca = parameters(format!("{} CA", table.name()), Vec::new(), today)?;
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

    let mut server = parameters(table.name(), table.hosts(), today)?;
    server.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // Python 3.13 and later refuse a certificate without one.
    server.use_authority_key_identifier_extension = true;
    let server_key = KeyPair::generate()?;

    Ok(Certificates {
        ca_certificate: ca.pem(),
        ca_key: ca.key().serialize_pem(),
        server_certificate: server.signed_by(&server_key, &ca)?.pem(),
        server_key: server_key.serialize_pem(),
    })
}

fn parameters(name: String, hosts: Vec<String>, today: Date) -> Result<CertificateParams, rcgen::Error> {
    let midnight =
        |date: Date| rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8);
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    // A client's clock may be behind ours.
    parameters.not_before = midnight(today - 1.day());
    parameters.not_after = midnight(today + VALID_DAYS.days());
    Ok(parameters)
}

pub fn new_token() -> String {
    rand::random::<[u8; 32]>().map(|byte| format!("{byte:02x}")).concat()
}

#[cfg(test)]
mod tests {
    use rustls::client::verify_server_name;
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;
    use rustls::server::ParsedCertificate;
    use serde_json::json;

    use super::*;
    use crate::table::tests::table;

    #[test]
    fn a_certificate_names_its_own_table_only() {
        let issued = issue_certificates(&table(json!({"dimension": 8})), Timestamp::now()).unwrap();
        let der = CertificateDer::from_pem_slice(issued.server_certificate.as_bytes()).unwrap();
        let certificate = ParsedCertificate::try_from(&der).unwrap();
        let names = |host: &str| verify_server_name(&certificate, &host.try_into().unwrap()).is_ok();
        for host in [
            "movies",
            "movies.ml.svc",
            "movies.ml.svc.cluster.local",
            "movies-17.movies-shards.ml.svc",
            "localhost",
            "127.0.0.1",
        ] {
            assert!(names(host), "{host}");
        }
        assert!(!names("users.ml.svc"));
    }
}
