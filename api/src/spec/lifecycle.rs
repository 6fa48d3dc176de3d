//! When rows come to exist, and when they go.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::ByteSize;
use crate::{Code, Error, Result, ensure};

const UNITS: [(&str, u32); 4] = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];
/// The counters have a byte each.
pub const MAX_MIN_UPDATES: u32 = 255;

/// A time of at least a second, written as a whole number and a unit: `30d`, `12h`, `15m` or `90s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period {
    pub seconds: u32,
}

impl Period {
    const MAX_SECONDS: u32 = 9999 * 86_400;
}

impl FromStr for Period {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let in_unit = |(suffix, unit): &(&str, u32)| {
            let number = text.strip_suffix(suffix).filter(|number| !number.starts_with('+'))?;
            number.parse::<u32>().ok()?.checked_mul(*unit)
        };
        match UNITS.iter().find_map(in_unit) {
            Some(seconds @ 1..=Self::MAX_SECONDS) => Ok(Self { seconds }),
            _ => Err(Code::InvalidConfig
                .error(format!("{text:?} is not a time from 1s to 9999d; write it like 30d, 12h or 90s"))),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let whole = UNITS.iter().find(|(_, unit)| self.seconds.is_multiple_of(*unit));
        let (suffix, unit) = whole.expect("the last unit is one second");
        write!(f, "{}{suffix}", self.seconds / unit)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An error from within a visitor names the field.
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = Period;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a time such as 30d")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Period, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_str(Visitor)
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for Period {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "string", "pattern": "^([1-9][0-9]{0,3}d|[1-9][0-9]{0,4}h|[1-9][0-9]{0,6}[ms])$"})
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Admission {
    /// An id without a row gets one in this update of it, from 1 to 255. Its gradients in the updates
    /// before are dropped.
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = MAX_MIN_UPDATES)))]
    pub min_updates: u32,
    /// RAM in each shard for counting, at 8 bytes an id. When it is full, the ids that were seen
    /// longest ago are forgotten. Defaults to 64Mi, and is at least 16Ki.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
}

impl Admission {
    pub fn bytes(&self) -> u64 {
        self.size.map_or(64 << 20, |size| size.0)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let count = self.min_updates;
        ensure!(
            (1..=MAX_MIN_UPDATES).contains(&count),
            InvalidConfig,
            "spec.admission.minUpdates is {count}, but must be from 1 to {MAX_MIN_UPDATES}"
        );
        ensure!(self.bytes() >= 16 << 10, InvalidConfig, "spec.admission.size must be at least 16Ki");
        Ok(())
    }
}
