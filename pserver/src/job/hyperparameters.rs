//! The options of a table that a push may replace for one step.

use super::{Optimizer, Table};

/// How one step updates a table. Start from [`Table::hyperparameters`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// An optimizer of the table's own kind. The table's schedule multiplies its rate. An initial
    /// accumulator applies to the rows that the step's gradients create.
    pub optimizer: Optimizer,
    /// Replaces [`Table::l2`].
    pub l2: f32,
    /// Replaces [`Table::clip`].
    pub clip: Option<f32>,
}

impl Table {
    /// The values that a step uses unless it gives others.
    pub fn hyperparameters(&self) -> Hyperparameters {
        Hyperparameters { optimizer: self.optimizer, l2: self.l2, clip: self.clip }
    }
}

impl Hyperparameters {
    /// Checks that a step may use these values for `table`.
    pub(crate) fn validate(&self, table: &Table) -> Result<(), String> {
        let (name, kind, given_kind) = (&table.name, table.optimizer.kind(), self.optimizer.kind());
        if kind != given_kind {
            let remedy = match (table.optimizer, self.optimizer) {
                (Optimizer::Sgd { .. }, Optimizer::Momentum { .. }) => {
                    "give the optimizer a momentum from the start"
                }
                _ => "keep one kind of optimizer for the whole job",
            };
            return Err(format!(
                "table {name:?} has the optimizer {kind}, and cannot take a step with {given_kind}; {remedy}"
            ));
        }
        self.problem().map_or(Ok(()), |problem| Err(format!("table {name:?}: {problem}")))
    }

    /// The name of the first field that differs, and its value in `self` and in `other`. Both must
    /// have the same kind of optimizer.
    pub(crate) fn difference(&self, other: &Self) -> Option<(&'static str, [String; 2])> {
        let show = |value: Option<f32>| value.map_or("unset".into(), |value| value.to_string());
        let mut pairs = self.fields().zip(other.fields());
        let ((name, ours), (_, theirs)) = pairs.find(|(ours, theirs)| ours != theirs)?;
        Some((name, [ours, theirs].map(show)))
    }

    fn fields(&self) -> impl Iterator<Item = (&'static str, Option<f32>)> {
        let of_optimizer = match self.optimizer {
            Optimizer::Sgd { rate } => vec![("rate", rate)],
            Optimizer::Momentum { rate, momentum } => vec![("rate", rate), ("momentum", momentum)],
            Optimizer::Adagrad { rate, epsilon, initial_accumulator }
            | Optimizer::RowWiseAdagrad { rate, epsilon, initial_accumulator } => {
                vec![
                    ("rate", rate),
                    ("epsilon", epsilon),
                    ("initial accumulator", initial_accumulator),
                ]
            }
            Optimizer::Adam { rate, beta1, beta2, epsilon } => {
                vec![("rate", rate), ("beta1", beta1), ("beta2", beta2), ("epsilon", epsilon)]
            }
            Optimizer::Ftrl { rate, beta, l1, l2 } => {
                vec![("rate", rate), ("beta", beta), ("l1", l1), ("l2", l2)]
            }
        };
        let of_optimizer = of_optimizer.into_iter().map(|(name, value)| (name, Some(value)));
        of_optimizer.chain([("weight decay (l2)", Some(self.l2)), ("clip", self.clip)])
    }
}
