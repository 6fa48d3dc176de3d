//! Issues and renews a table's certificates. Each table is its own authority, so that no table can
//! pose as another.
//!
//! The authority keeps its key and name when it is renewed. So a client that holds the old `ca.crt`
//! accepts the new certificates, and nothing has to restart.

use embank_api::{Code, Context, Result, ensure};
use k8s_openapi::jiff::{SignedDuration, Timestamp, tz::TimeZone};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::client::verify_server_name;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;

use crate::table::Table;

struct Lifetime {
    days: i64,
    /// Also how long the operator may stay away.
    renew_days_early: i64,
}

const AUTHORITY: Lifetime = Lifetime { days: 3650, renew_days_early: 1825 };
const SERVER: Lifetime = Lifetime { days: 180, renew_days_early: 120 };

fn days(count: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * count)
}

/// In PEM. What is missing is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Certificates {
    pub ca_certificate: String,
    pub ca_key: String,
    pub server_certificate: String,
    pub server_key: String,
}

impl Certificates {
    /// Replaces what is missing, damaged or ageing.
    pub fn renewed(self, table: &Table, now: Timestamp) -> Result<Self> {
        self.renew(table, now).or_code(Code::Internal, "issuing a certificate")
    }

    fn renew(mut self, table: &Table, now: Timestamp) -> Result<Self, rcgen::Error> {
        let ca_key = match KeyPair::from_pem(&self.ca_key) {
            Ok(key) => key,
            Err(_) => {
                let key = KeyPair::generate()?;
                self = Self { ca_key: key.serialize_pem(), ..Self::default() };
                key
            }
        };
        let mut ca = parameters(format!("{} CA", table.name()), Vec::new(), &AUTHORITY, now)?;
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        if !lasts(&self.ca_certificate, &self.ca_key, &AUTHORITY, now) {
            self.ca_certificate = ca.self_signed(&ca_key)?.pem();
        }
        if !lasts(&self.server_certificate, &self.server_key, &SERVER, now) {
            let mut server = parameters(table.name(), table.hosts(), &SERVER, now)?;
            server.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            // Python 3.13 and later refuse a certificate without one.
            server.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            self.server_certificate = server.signed_by(&key, &Issuer::new(ca, ca_key))?.pem();
            self.server_key = key.serialize_pem();
        }
        Ok(self)
    }
}

fn lasts(certificate: &str, key: &str, lifetime: &Lifetime, now: Timestamp) -> bool {
    let (Ok(certificate), Ok(key)) = (Certificate::parse(certificate), KeyPair::from_pem(key)) else {
        return false;
    };
    certificate.public_key == key.subject_public_key_info()
        && now + days(lifetime.renew_days_early) < certificate.ends
}

fn parameters(
    name: String,
    hosts: Vec<String>,
    lifetime: &Lifetime,
    now: Timestamp,
) -> Result<CertificateParams, rcgen::Error> {
    let midnight = |time: Timestamp| {
        let date = time.to_zoned(TimeZone::UTC).date();
        rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    // The default follows from the key, which a renewed authority keeps.
    parameters.serial_number = Some(rand::random::<u64>().into());
    // A client's clock may be behind ours.
    parameters.not_before = midnight(now - days(1));
    parameters.not_after = midnight(now + days(lifetime.days));
    Ok(parameters)
}

/// The first certificate of a chain.
pub struct Certificate {
    der: CertificateDer<'static>,
    public_key: Vec<u8>,
    starts: Timestamp,
    pub ends: Timestamp,
}

impl Certificate {
    pub fn parse(pem: &str) -> Result<Self> {
        // A parser's own error may quote the text, which could be a key in the wrong place.
        let parsed = || {
            let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
            let (_, fields) = x509_parser::parse_x509_certificate(&der).ok()?;
            let (validity, public_key) = (fields.validity(), fields.public_key().raw.to_vec());
            let time = |time: x509_parser::time::ASN1Time| {
                Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
            };
            let (starts, ends) = (time(validity.not_before), time(validity.not_after));
            Some(Self { der, public_key, starts, ends })
        };
        parsed().ok_or_else(|| Code::InvalidConfig.error("it is not a certificate in PEM"))
    }

    pub fn check_names(&self, host: &str) -> Result<()> {
        let certificate =
            ParsedCertificate::try_from(&self.der).or_code(Code::InvalidConfig, "it can't be used")?;
        let name = ServerName::try_from(host).or_code(Code::InvalidConfig, host)?;
        ensure!(verify_server_name(&certificate, &name).is_ok(), InvalidConfig, "it doesn't name {host}");
        Ok(())
    }

    /// In the last tenth of its life, when whatever renews it should have done so.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.ends.duration_since(now) < self.ends.duration_since(self.starts) / 10
    }
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::client::verify_server_cert_signed_by_trust_anchor;
    use rustls::pki_types::UnixTime;
    use serde_json::json;

    use super::*;
    use crate::table::tests::table;

    fn day(number: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + days(20_000 + number)
    }

    fn renew(old: &Certificates, on: i64) -> Certificates {
        old.clone().renewed(&table(json!({"dimension": 8})), day(on)).unwrap()
    }

    fn trusts(client: &Certificates, server: &Certificates, on: i64) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add(Certificate::parse(&client.ca_certificate).unwrap().der).unwrap();
        let der = Certificate::parse(&server.server_certificate).unwrap().der;
        let now = UnixTime::since_unix_epoch(day(on).as_duration().unsigned_abs());
        embank_client::install_tls_provider();
        let algorithms =
            rustls::crypto::CryptoProvider::get_default().unwrap().signature_verification_algorithms.all;
        let server = ParsedCertificate::try_from(&der).unwrap();
        verify_server_cert_signed_by_trust_anchor(&server, &roots, &[], now, algorithms).is_ok()
    }

    #[test]
    fn a_certificate_names_its_own_table_only() {
        let certificate = Certificate::parse(&renew(&Certificates::default(), 0).server_certificate).unwrap();
        for host in [
            "movies",
            "movies.ml.svc.cluster.local",
            "movies-17.movies-shards.ml.svc",
            "localhost",
            "127.0.0.1",
        ] {
            certificate.check_names(host).unwrap();
        }
        assert!(certificate.check_names("users.ml.svc").is_err());
        assert_eq!([160, 170].map(|on| certificate.is_overdue(day(on))), [false, true]);
    }

    #[test]
    fn clients_of_the_first_authority_accept_every_renewal() {
        let first = renew(&Certificates::default(), 0);
        assert_eq!(renew(&first, 59), first);
        let second = renew(&first, 61);
        assert_eq!(second.ca_certificate, first.ca_certificate);
        assert!(trusts(&first, &second, 200) && !trusts(&first, &first, 200));
        let late = renew(&second, 2000);
        assert_ne!(late.ca_certificate, first.ca_certificate);
        assert!(trusts(&first, &late, 2000) && trusts(&late, &second, 200));
    }

    #[test]
    fn damage_is_mended_and_only_a_lost_key_makes_a_new_authority() {
        let first = renew(&Certificates::default(), 0);
        let mended = renew(&Certificates { server_key: first.ca_key.clone(), ..first.clone() }, 0);
        assert!(mended.server_key != first.ca_key && trusts(&first, &mended, 0));
        let new = renew(&Certificates { ca_key: "lost".into(), ..first.clone() }, 0);
        assert!(trusts(&new, &new, 0) && !trusts(&first, &new, 0));
    }
}
