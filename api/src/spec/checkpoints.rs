use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::{ByteSize, validate_name};
use crate::{Code, Context, Result, ensure};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Checkpoints {
    /// When to take one: five fields, as in a CronJob.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// The IANA time zone of the schedule. Defaults to UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    /// How many checkpoints stay on the shards' volumes. Without a bucket those are the only copies,
    /// so named ones stay besides.
    pub keep_local: u32,
    /// How many complete, unnamed checkpoints stay. Named ones stay until they are deleted.
    pub keep: u32,
    /// A checkpoint that isn't complete after this long has failed. Its upload still goes on.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    pub deadline_seconds: u32,
    /// The most bytes a second that each node uploads. No limit by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upload_rate: Option<ByteSize>,
    /// The bucket that checkpoints are uploaded to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object_store: Option<ObjectStore>,
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self {
            schedule: None,
            time_zone: None,
            keep_local: 2,
            keep: 10,
            deadline_seconds: 3600,
            upload_rate: None,
            object_store: None,
        }
    }
}

impl Checkpoints {
    pub fn parse_schedule(&self) -> Result<Option<Schedule>> {
        let zone = match &self.time_zone {
            Some(name) => TimeZone::get(name).or_code(Code::InvalidConfig, "timeZone")?,
            None => TimeZone::UTC,
        };
        let Some(text) = &self.schedule else { return Ok(None) };
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
        let cron = (parser.parse(text))
            .or_code(Code::InvalidConfig, format_args!("schedule {text:?} is not five cron fields"))?;
        let schedule = Schedule { cron, zone };
        let fires = schedule.next_after(Timestamp::UNIX_EPOCH).is_some();
        ensure!(fires, InvalidConfig, "schedule {text:?} names no day that exists");
        Ok(Some(schedule))
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.parse_schedule()?;
        ensure!(self.keep > 0, InvalidConfig, "keep must be at least 1");
        ensure!(self.deadline_seconds > 0, InvalidConfig, "deadlineSeconds must be at least 1");
        let is_usable = self.upload_rate.is_none_or(|rate| rate.0 >= 1 << 10);
        ensure!(is_usable, InvalidConfig, "uploadRate must be at least 1Ki");
        match &self.object_store {
            Some(store) => store.validate(),
            None => {
                ensure!(self.keep_local > 0, InvalidConfig, "keepLocal can be 0 only with an objectStore");
                Ok(())
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let whole_second = Timestamp::from_second(time.as_second()).ok()?;
        let next = self.cron.find_next_occurrence(&whole_second.to_zoned_datetime(self.zone.clone()), false);
        next.ok().map(|next| next.timestamp())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ObjectStore {
    /// `s3://bucket/prefix`, `gs://bucket/prefix`, `az://container/prefix` or `file:///folder`.
    pub url: String,
    /// A Secret that holds the cloud's usual variables, such as `AWS_ACCESS_KEY_ID`. Standalone
    /// runs take those from the environment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials_secret: Option<String>,
    /// Use the identity of the machine or pod instead of keys.
    #[serde(default)]
    pub ambient_credentials: bool,
    /// The address of a compatible service, such as MinIO.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// The region of an S3 bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// Allow an endpoint without TLS.
    #[serde(default)]
    pub allow_http: bool,
}

impl ObjectStore {
    /// With keys from the environment, and the cloud's own endpoint.
    pub fn at(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            credentials_secret: None,
            ambient_credentials: false,
            endpoint: None,
            region: None,
            allow_http: false,
        }
    }

    /// Whether reaching the store takes credentials.
    pub fn is_cloud(&self) -> bool {
        !self.url.starts_with("file://")
    }

    pub fn validate(&self) -> Result<()> {
        let url = &self.url;
        let starts = ["s3://", "gs://", "az://", "file:///"];
        ensure!(
            starts.iter().any(|start| url.strip_prefix(start).is_some_and(|rest| !rest.is_empty())),
            InvalidConfig,
            "objectStore.url is {url:?}, but must be s3://, gs:// or az:// and a bucket, or file:/// and a folder"
        );
        ensure!(
            !(self.ambient_credentials && self.credentials_secret.is_some()),
            InvalidConfig,
            "objectStore takes credentialsSecret or ambientCredentials, not both"
        );
        ensure!(
            self.allow_http || !self.endpoint.as_ref().is_some_and(|url| url.starts_with("http://")),
            InvalidConfig,
            "objectStore.endpoint has no TLS; set allowHttp: true to use it"
        );
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RestoreFrom {
    /// The bucket that the source table uploaded to.
    pub object_store: ObjectStore,
    /// The name of the source table.
    pub table: String,
    /// The namespace of the source table. Needed only where the name is ambiguous.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The uid of the source table. Needed only where the name is ambiguous.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// A checkpoint's id or name, a step such as `step=1000`, or `latest`.
    #[serde(default = "latest")]
    pub checkpoint: String,
}

fn latest() -> String {
    crate::checkpoint::LATEST.into()
}

impl RestoreFrom {
    pub(super) fn validate(&self) -> Result<()> {
        validate_name("table", &self.table)?;
        self.namespace.iter().try_for_each(|namespace| validate_name("namespace", namespace))?;
        self.uid.iter().try_for_each(|uid| validate_name("uid", uid))?;
        self.object_store.validate()
    }
}
