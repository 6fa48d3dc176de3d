use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

/// An unwritten row is a pure function of these settings and its id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Initializer {
    /// `uniform` (the default) or `constant`.
    #[serde(default, rename = "type")]
    pub kind: InitializerKind,
    /// The lower end of `uniform`. Defaults to -0.05.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub low: Option<f64>,
    /// The upper end of `uniform`. Defaults to 0.05.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high: Option<f64>,
    /// The number that `constant` fills rows with. Defaults to 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
    /// Tables with different seeds have unrelated initial rows.
    #[serde(default)]
    pub seed: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum InitializerKind {
    #[default]
    Uniform,
    Constant,
}

impl Initializer {
    /// The least and greatest initial number.
    pub fn bounds(&self) -> (f64, f64) {
        match self.kind {
            InitializerKind::Uniform => (self.low.unwrap_or(-0.05), self.high.unwrap_or(0.05)),
            InitializerKind::Constant => (self.value.unwrap_or(0.0), self.value.unwrap_or(0.0)),
        }
    }

    /// Spells the defaults out, so that two ways to write one initialiser compare equal.
    pub(super) fn with_defaults(self) -> Self {
        let (low, high) = self.bounds();
        match self.kind {
            InitializerKind::Uniform => Self { low: Some(low), high: Some(high), ..self },
            InitializerKind::Constant => Self { value: Some(low), seed: 0, ..self },
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        match self.kind {
            InitializerKind::Uniform => {
                ensure!(self.value.is_none(), InvalidConfig, "value goes with type constant, not uniform");
            }
            InitializerKind::Constant => {
                let unbounded = self.low.or(self.high).is_none();
                ensure!(unbounded, InvalidConfig, "low and high go with type uniform, not constant");
            }
        }
        let (low, high) = self.bounds();
        ensure!(
            (high as f32 - low as f32).is_finite(),
            InvalidConfig,
            "its numbers must be finite as float32"
        );
        ensure!(low <= high, InvalidConfig, "low ({low}) is above high ({high})");
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Optimizer {
    /// `sgd` (the default), `adagrad` or `rowwiseAdagrad`. Can't change.
    #[serde(rename = "type")]
    pub kind: OptimizerKind,
    /// Used by updates that don't bring their own.
    pub learning_rate: f64,
    /// Added to the root of Adagrad's running sum before dividing by it.
    pub eps: f64,
}

impl Default for Optimizer {
    fn default() -> Self {
        Self { kind: OptimizerKind::Sgd, learning_rate: 0.01, eps: 1e-10 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum OptimizerKind {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
}

impl OptimizerKind {
    /// How many numbers of state follow the weights of a row.
    pub fn state_len(self, dimension: usize) -> usize {
        match self {
            Self::Sgd => 0,
            Self::Adagrad => dimension,
            Self::RowwiseAdagrad => 1,
        }
    }
}

impl Optimizer {
    pub(super) fn validate(&self) -> Result<()> {
        let (rate, eps) = (self.learning_rate as f32, self.eps as f32);
        ensure!(
            rate.is_finite() && rate >= 0.0,
            InvalidConfig,
            "learningRate must be finite and not negative"
        );
        ensure!(eps.is_finite() && eps > 0.0, InvalidConfig, "eps must be finite and above 0 as float32");
        Ok(())
    }
}
