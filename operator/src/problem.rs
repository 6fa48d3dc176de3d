//! Why a table isn't as its spec asks.

/// The `reason` of a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidSpec,
    NameTaken,
    MissingSecret,
    InvalidSecret,
    ApiRefused,
    NoGpu,
    VolumeUnbound,
    Unschedulable,
    CannotStart,
    RestoreFailed,
    ShardFailed,
    ReshardFailed,
    CannotFollow,
    VolumeCannotGrow,
    CertificateExpiring,
    Starting,
    Updating,
    Resharding,
    Switching,
    VolumeGrowing,
    Deleting,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { reason: self, message: message.into() }
    }

    /// Whether someone has to act. The others pass by themselves.
    pub fn is_fault(self) -> bool {
        !matches!(
            self,
            Self::Starting
                | Self::Updating
                | Self::Resharding
                | Self::Switching
                | Self::VolumeGrowing
                | Self::Deleting
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

/// What stops a reconcile early.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    /// Goes into the status.
    #[error("{}", .0.message)]
    Stuck(Problem),
    /// Says nothing about the table, so the status stays as it is.
    #[error(transparent)]
    Retry(kube::Error),
}

impl From<Problem> for Halt {
    fn from(problem: Problem) -> Self {
        Self::Stuck(problem)
    }
}

impl From<embank_api::Error> for Halt {
    fn from(error: embank_api::Error) -> Self {
        Reason::InvalidSpec.because(error.message).into()
    }
}

impl From<kube::Error> for Halt {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(refusal) = &error else { return Self::Retry(error) };
        // An apply that doesn't fit the schema gets 500, as does one whose webhook is down.
        let lasts = matches!(refusal.code, 400 | 403 | 404 | 413 | 422)
            || ["typed patch", "failed calling webhook"].iter().any(|words| refusal.message.contains(words));
        if lasts { Reason::ApiRefused.because(&refusal.message).into() } else { Self::Retry(error) }
    }
}
