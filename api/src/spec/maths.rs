use serde::{Deserialize, Serialize};

use crate::{Code, Result, ensure};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum Dtype {
    #[default]
    Float32,
    Float16,
    Bfloat16,
    Int8,
}

impl Dtype {
    /// How many 32-bit words hold the weights of a row.
    pub fn words(self, dimension: usize) -> usize {
        match self {
            Self::Float32 => dimension,
            Self::Float16 | Self::Bfloat16 => dimension.div_ceil(2),
            // The row's step and least weight come first.
            Self::Int8 => 2 + dimension.div_ceil(4),
        }
    }

    /// A weight beyond this is stored as this.
    pub fn largest(self) -> f32 {
        match self {
            Self::Float32 => f32::MAX,
            Self::Float16 => 65504.0,
            Self::Bfloat16 => f32::from_bits(0x7f7f << 16),
            // So that a row's range is finite too.
            Self::Int8 => 1e38,
        }
    }
}

/// An unwritten row is a pure function of these settings and its id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Initializer {
    /// `uniform` (the default), `normal`, `truncatedNormal` (within two `std` of the mean) or
    /// `constant`.
    #[serde(default, rename = "type")]
    pub kind: InitializerKind,
    /// The lower end of `uniform`. Defaults to -0.05.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub low: Option<f64>,
    /// The upper end of `uniform`. Defaults to 0.05.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high: Option<f64>,
    /// The mean of `normal` and `truncatedNormal`. Defaults to 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean: Option<f64>,
    /// Their standard deviation, before any truncation. Defaults to 0.05.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub std: Option<f64>,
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
    Normal,
    TruncatedNormal,
    Constant,
}

impl Initializer {
    /// The ends of `uniform`, the mean and deviation of a normal one, or a constant twice.
    pub fn parameters(&self) -> (f64, f64) {
        match self.kind {
            InitializerKind::Uniform => (self.low.unwrap_or(-0.05), self.high.unwrap_or(0.05)),
            InitializerKind::Constant => (self.value.unwrap_or(0.0), self.value.unwrap_or(0.0)),
            _ => (self.mean.unwrap_or(0.0), self.std.unwrap_or(0.05)),
        }
    }

    /// Spells the defaults out, so that two ways to write one initialiser compare equal.
    pub(super) fn with_defaults(self) -> Self {
        let (first, second) = self.parameters();
        match self.kind {
            InitializerKind::Uniform => Self { low: Some(first), high: Some(second), ..self },
            InitializerKind::Constant => Self { value: Some(first), seed: 0, ..self },
            _ => Self { mean: Some(first), std: Some(second), ..self },
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        use InitializerKind::{Constant, Normal, TruncatedNormal, Uniform};
        refuse_strays(
            self.kind,
            &[
                ("low", self.low.is_some(), &[Uniform]),
                ("high", self.high.is_some(), &[Uniform]),
                ("mean", self.mean.is_some(), &[Normal, TruncatedNormal]),
                ("std", self.std.is_some(), &[Normal, TruncatedNormal]),
                ("value", self.value.is_some(), &[Constant]),
            ],
        )?;
        let (first, second) = self.parameters();
        let is_normal = matches!(self.kind, Normal | TruncatedNormal);
        let reach =
            if is_normal { (first.abs() + 6.0 * second) as f32 } else { second as f32 - first as f32 };
        ensure!(reach.is_finite(), InvalidConfig, "its numbers must be finite as float32");
        ensure!(is_normal || first <= second, InvalidConfig, "low ({first}) is above high ({second})");
        ensure!(!is_normal || second >= 0.0, InvalidConfig, "std ({second}) is negative");
        Ok(())
    }
}

/// Each field has its name, whether it is set, and the types that take it.
fn refuse_strays<K: PartialEq + Serialize>(kind: K, fields: &[(&str, bool, &[K])]) -> Result<()> {
    let Some((field, _, kinds)) = fields.iter().find(|(_, is_set, kinds)| *is_set && !kinds.contains(&kind))
    else {
        return Ok(());
    };
    let name = |kind: &K| serde_json::json!(kind).as_str().unwrap_or_default().to_owned();
    let kinds = Vec::from_iter(kinds.iter().map(name)).join(" or ");
    Err(Code::InvalidConfig.error(format!("{field} goes with type {kinds}, not {}", name(&kind))))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Optimizer {
    /// `sgd` (the default), `adagrad`, `rowwiseAdagrad`, `adam` or `ftrl`. Can't change.
    #[serde(rename = "type")]
    pub kind: OptimizerKind,
    /// Used by updates that don't bring their own.
    pub learning_rate: f64,
    /// This much of each weight is added to its gradient, in the rows that an update names.
    pub weight_decay: f64,
    /// Added to the root of the squared gradients before dividing by it. Defaults to 1e-10, and to
    /// 1e-8 for Adam.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eps: Option<f64>,
    /// How much of Adam's mean gradient a step keeps. Defaults to 0.9.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub beta1: Option<f64>,
    /// How much of Adam's mean squared gradient a step keeps. Defaults to 0.999.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub beta2: Option<f64>,
    /// FTRL's damping of the first steps. Defaults to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub beta: Option<f64>,
    /// FTRL's L1 strength. Defaults to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub l1: Option<f64>,
    /// FTRL's L2 strength. Defaults to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub l2: Option<f64>,
}

impl Default for Optimizer {
    fn default() -> Self {
        let (kind, learning_rate, weight_decay) = (OptimizerKind::Sgd, 0.01, 0.0);
        Self {
            kind,
            learning_rate,
            weight_decay,
            eps: None,
            beta1: None,
            beta2: None,
            beta: None,
            l1: None,
            l2: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum OptimizerKind {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    Ftrl,
}

impl OptimizerKind {
    /// How many numbers of state follow the weights of a row.
    pub fn state_len(self, dimension: usize) -> usize {
        match self {
            Self::Sgd => 0,
            Self::Adagrad => dimension,
            Self::RowwiseAdagrad => 1,
            // Both moments, then the step.
            Self::Adam => 2 * dimension + 1,
            // z, then n.
            Self::Ftrl => 2 * dimension,
        }
    }

    /// The column of a row's state that has a negative sum of squares or step, which would give NaNs.
    pub fn impossible_state(self, dimension: usize, state: &[f32]) -> Option<usize> {
        let signed = if matches!(self, Self::Adam | Self::Ftrl) { dimension } else { 0 };
        state.iter().skip(signed).position(|&number| number < 0.0).map(|at| signed + at)
    }
}

impl Optimizer {
    pub fn eps(&self) -> f64 {
        self.eps.unwrap_or(if self.kind == OptimizerKind::Adam { 1e-8 } else { 1e-10 })
    }

    pub fn betas(&self) -> [f64; 2] {
        [self.beta1.unwrap_or(0.9), self.beta2.unwrap_or(0.999)]
    }

    /// FTRL's beta, l1 and l2.
    pub fn ftrl(&self) -> [f64; 3] {
        [self.beta.unwrap_or(1.0), self.l1.unwrap_or(0.0), self.l2.unwrap_or(0.0)]
    }

    pub(super) fn validate(&self) -> Result<()> {
        use OptimizerKind::{Adam, Ftrl};
        refuse_strays(
            self.kind,
            &[
                ("beta1", self.beta1.is_some(), &[Adam]),
                ("beta2", self.beta2.is_some(), &[Adam]),
                ("beta", self.beta.is_some(), &[Ftrl]),
                ("l1", self.l1.is_some(), &[Ftrl]),
                ("l2", self.l2.is_some(), &[Ftrl]),
            ],
        )?;
        let [beta, l1, l2] = self.ftrl();
        for (field, number) in
            [("learningRate", self.learning_rate), ("weightDecay", self.weight_decay), ("l1", l1), ("l2", l2)]
        {
            let usable = (number as f32).is_finite() && number >= 0.0;
            ensure!(usable, InvalidConfig, "{field} must be finite and not negative");
        }
        for (field, number) in [("eps", self.eps() as f32), ("beta", beta as f32)] {
            ensure!(
                number.is_finite() && number > 0.0,
                InvalidConfig,
                "{field} must be finite and above 0 as float32"
            );
        }
        let usable = self.betas().iter().all(|beta| (0.0..1.0).contains(beta));
        ensure!(usable, InvalidConfig, "beta1 and beta2 must be at least 0 and below 1");
        Ok(())
    }
}
