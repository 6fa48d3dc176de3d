//! Builds the client of an object store.
//!
//! Given no keys, each of the library's builders calls the cloud's metadata address, even with a
//! custom endpoint. So keys are checked for here, before a builder exists.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use embank_api::{Code, Context, Result, ensure, spec};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStore, RetryConfig};

/// Each purpose can have keys of its own, in variables with its prefix.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Checkpoints,
    Restore,
}

impl Purpose {
    fn prefix(self) -> &'static str {
        match self {
            Self::Checkpoints => "EMBANK_CHECKPOINTS_",
            Self::Restore => "EMBANK_RESTORE_",
        }
    }
}

/// The sets of variables that a cloud takes as keys. Any one whole set will do.
fn key_sets(scheme: &str) -> &'static [&'static [&'static str]] {
    match scheme {
        "s3" => &[&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]],
        "gs" => &[
            &["GOOGLE_SERVICE_ACCOUNT_KEY"],
            &["GOOGLE_SERVICE_ACCOUNT"],
            &["GOOGLE_APPLICATION_CREDENTIALS"],
        ],
        _ => &[
            &["AZURE_STORAGE_ACCOUNT_KEY"],
            &["AZURE_STORAGE_SAS_TOKEN"],
            &["AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID"],
        ],
    }
}

/// The variables that a store is built from. Without `ambientCredentials` those are one set of
/// keys and the plain settings, so that nothing else in the environment can lend an identity.
fn choose_variables(
    store: &spec::ObjectStore,
    scheme: &str,
    purpose: Purpose,
    environment: BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    let own = environment
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(purpose.prefix())?.into(), value.clone())));
    let own: BTreeMap<String, String> = own.collect();
    let mut variables = if own.is_empty() { environment } else { own };
    let cloud = key_sets(scheme)[0][0].split_inclusive('_').next().unwrap_or_default();
    variables.retain(|name, value| name.starts_with(cloud) && !value.is_empty());
    if !store.ambient_credentials {
        let keys = key_sets(scheme).iter().find(|set| set.iter().all(|name| variables.contains_key(*name)));
        let wanted = key_sets(scheme).iter().map(|set| set.join(" and ")).collect::<Vec<_>>().join(", or ");
        let keys = keys.ok_or_else(|| {
            Code::InvalidConfig
                .error(format!("{} needs keys ({wanted}) or ambientCredentials: true", store.url))
        })?;
        let plain =
            ["_REGION", "_ENDPOINT", "_ENDPOINT_URL", "_SESSION_TOKEN", "_ACCOUNT_NAME", "_AUTHORITY_HOST"];
        variables
            .retain(|name, _| keys.contains(&name.as_str()) || plain.iter().any(|end| name.ends_with(end)));
    }
    Ok(variables)
}

pub fn folder_of(url: &str) -> Option<std::path::PathBuf> {
    let url = reqwest::Url::parse(url).ok()?;
    (url.scheme() == "file" && url.query().or(url.fragment()).is_none()).then(|| url.to_file_path().ok())?
}

/// Gives the store, and the path in it that the URL names.
pub fn connect(store: &spec::ObjectStore, purpose: Purpose) -> Result<(Arc<dyn ObjectStore>, Path)> {
    let url = &store.url;
    if !store.is_cloud() {
        let folder = folder_of(url)
            .ok_or_else(|| Code::InvalidConfig.error(format!("{url} is not a folder's URL")))?;
        ensure!(purpose == Purpose::Checkpoints || folder.is_dir(), NotFound, "{url} doesn't exist");
        // Not as the store's prefix, which must exist: a folder that is away mustn't stop a start.
        let root = Path::from_absolute_path(folder).or_code(Code::InvalidConfig, url)?;
        return Ok((Arc::new(LocalFileSystem::new().with_fsync(true)), root));
    }

    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let prefix = Path::parse(prefix).or_code(Code::InvalidConfig, url)?;
    let environment =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let variables = choose_variables(store, scheme, purpose, environment.collect())?;
    embank_client::install_tls_provider();
    // The manifest's settings come last, and so win.
    let mut settings: Vec<_> =
        variables.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
    if let Some(endpoint) = &store.endpoint {
        settings.retain(|(name, _)| name != "aws_endpoint_url_s3");
        settings.push((if scheme == "gs" { "base_url" } else { "endpoint" }.into(), endpoint.clone()));
    }
    settings.extend(store.region.clone().map(|region| ("region".into(), region)));
    // Objects are deleted one at a time, and not every compatible service has the call for many.
    settings.push(("disable_bulk_delete".into(), "true".into()));
    // Loading the system's certificates fails where there are none, even if no call needs them.
    let is_plain = scheme == "s3"
        && !store.ambient_credentials
        && store.endpoint.as_ref().is_some_and(|url| url.starts_with("http://"));
    let client = ClientOptions::new()
        .with_allow_http(store.allow_http)
        .with_no_system_certificates(is_plain)
        .with_timeout(Duration::from_secs(120));
    // Few, so that an outage soon shows in the table's status. Callers try again for longer.
    let retry =
        RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(20), ..RetryConfig::default() };

    // The three builders have these methods in common, but no trait.
    macro_rules! build {
        ($builder:expr) => {{
            let known = settings.into_iter().filter_map(|(name, value)| Some((name.parse().ok()?, value)));
            let builder =
                known.fold($builder, |builder, (key, value)| builder.with_config(key, value.trim()));
            Arc::new(
                builder
                    .with_client_options(client)
                    .with_retry(retry)
                    .build()
                    .or_code(Code::InvalidConfig, url)?,
            )
        }};
    }
    let built: Arc<dyn ObjectStore> = match scheme {
        "s3" => build!(AmazonS3Builder::new().with_bucket_name(bucket)),
        "gs" => build!(GoogleCloudStorageBuilder::new().with_bucket_name(bucket)),
        _ => build!(MicrosoftAzureBuilder::new().with_container_name(bucket)),
    };
    Ok((built, prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, ambient: bool, environment: &[(&str, &str)]) -> Result<Vec<String>> {
        let store =
            serde_json::from_value(serde_json::json!({"url": url, "ambientCredentials": ambient})).unwrap();
        let environment = environment.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let variables = choose_variables(&store, &url[..2], Purpose::Restore, environment)?;
        Ok(variables.into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn a_cloud_without_whole_keys_is_refused() {
        let half = [("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", ""), ("AZURE_CLIENT_ID", "c")];
        for url in ["s3://b", "gs://b", "az://b"] {
            assert!(chosen(url, false, &half).unwrap_err().message.contains("ambientCredentials"));
        }
    }

    #[test]
    fn an_ambient_identity_is_used_only_when_asked_for() {
        let both = [("AZURE_STORAGE_SAS_TOKEN", "s"), ("AZURE_FEDERATED_TOKEN_FILE", "f"), ("HOME", "h")];
        assert_eq!(chosen("az://b", false, &both).unwrap(), ["AZURE_STORAGE_SAS_TOKEN=s"]);
        assert_eq!(chosen("az://b", true, &both[1..]).unwrap(), ["AZURE_FEDERATED_TOKEN_FILE=f"]);
    }

    #[test]
    fn a_purpose_with_its_own_keys_sees_no_others() {
        let environment = [
            ("AWS_SESSION_TOKEN", "other"),
            ("EMBANK_CHECKPOINTS_AWS_ACCESS_KEY_ID", "other"),
            ("EMBANK_RESTORE_AWS_ACCESS_KEY_ID", "a"),
            ("EMBANK_RESTORE_AWS_SECRET_ACCESS_KEY", "b"),
        ];
        assert_eq!(
            chosen("s3://b", false, &environment).unwrap(),
            ["AWS_ACCESS_KEY_ID=a", "AWS_SECRET_ACCESS_KEY=b"]
        );
    }
}
