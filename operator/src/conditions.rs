//! Kubernetes' conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;

/// A refusal by the API server may quote a whole object.
const MAX_MESSAGE_CHARS: usize = 1000;

/// Makes conditions that equal the previous ones when nothing has happened, so that no write is needed.
pub struct Conditions<'a> {
    pub previous: &'a [Condition],
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    /// `holds` is absent when it is unknown.
    pub fn make(&self, kind: &str, holds: Option<bool>, reason: &str, message: &str) -> Condition {
        let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let unchanged = self.previous.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.chars().take(MAX_MESSAGE_CHARS).collect(),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or(time(self.now.as_second()), |old| old.last_transition_time.clone()),
        }
    }

    pub fn is_transition(&self, new: &Condition) -> bool {
        !self
            .previous
            .iter()
            .any(|old| (&old.type_, &old.status, &old.reason) == (&new.type_, &new.status, &new.reason))
    }
}

/// Kubernetes keeps whole seconds, and a finer time would never equal the stored one.
pub fn time(unix_second: i64) -> Time {
    Time(Timestamp::from_second(unix_second).unwrap_or_default())
}
