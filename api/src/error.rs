use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of a failure. These names are the stable `code` of an HTTP problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    /// The request is malformed, and changed nothing.
    InvalidRequest,
    /// The manifest or the options can't work as given.
    InvalidConfig,
    Unauthorized,
    Forbidden,
    /// No such route, table or checkpoint.
    NotFound,
    /// A lookup with `missing: error` named an id that has no row.
    RowNotFound,
    MethodNotAllowed,
    /// The table went back to a checkpoint since the client connected.
    RolledBack,
    /// The request contradicts what is already there, such as a checkpoint's name.
    Conflict,
    /// The table follows another's checkpoints, and takes no writes or checkpoints of its own.
    ReadOnly,
    /// The request names a version that a serving table doesn't hold.
    WrongVersion,
    TooLarge,
    UnsupportedMediaType,
    /// The request names a shard that this node doesn't run, or ids of another shard.
    WrongShard,
    /// The idempotency key was already used for a different write.
    KeyReused,
    /// A bound was reached. Retry.
    Busy,
    /// A shard, disk or bucket can't be used right now. Retry.
    Unavailable,
    /// Stored data fails its checks.
    Corrupt,
    /// A fault in Embank, or a code that this version doesn't know.
    #[serde(other)]
    Internal,
}

impl Code {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }

    /// Whether sending the same request again may succeed.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Busy | Self::Unavailable)
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidRequest | Self::InvalidConfig => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound | Self::RowNotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::RolledBack | Self::Conflict | Self::ReadOnly | Self::WrongVersion => 409,
            Self::TooLarge => 413,
            Self::UnsupportedMediaType => 415,
            Self::WrongShard => 421,
            Self::KeyReused => 422,
            Self::Busy => 429,
            Self::Corrupt | Self::Internal => 500,
            Self::Unavailable => 503,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    #[serde(rename = "detail")]
    pub message: String,
}

impl Error {
    /// Says where the failure happened, keeping its code.
    pub fn within(self, place: impl Display) -> Self {
        self.code.error(format!("{place}: {}", self.message))
    }
}

/// Turns a library's error into ours, with its chain of causes.
pub trait Context<T> {
    fn or_code(self, code: Code, doing: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for Result<T, E> {
    fn or_code(self, code: Code, doing: impl Display) -> Result<T> {
        self.map_err(|error| {
            let mut message = format!("{doing}: {error}");
            for cause in std::iter::successors(error.source(), |cause| cause.source()) {
                // Many errors already repeat their cause.
                let cause = cause.to_string();
                if !message.contains(&cause) {
                    message = format!("{message}: {cause}");
                }
            }
            code.error(message)
        })
    }
}

/// Returns an error with this code and message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $code:ident, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Code::$code.error(format!($($message)+)));
        }
    }};
}
