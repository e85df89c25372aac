//! A job as protobuf, for claims and checkpoints.

use prost::Message as _;

use super::{Init, Job, Optimizer, Period, Shape, Table};
use crate::wire::{self, table};

impl Job {
    pub(crate) fn to_wire(&self) -> wire::Job {
        let setting = |(name, value): &(String, String)| wire::Setting {
            name: name.clone(),
            value: value.clone(),
        };
        wire::Job {
            trainers: self.trainers,
            seed: self.seed,
            tables: self.tables.iter().map(Table::to_wire).collect(),
            period: self.checkpoint_period.steps(),
            period_is_suggested: matches!(self.checkpoint_period, Period::Suggested(_)),
            settings: self.settings.iter().map(setting).collect(),
            description: self.description.clone(),
        }
    }

    /// Gives only jobs that are valid.
    pub(crate) fn from_wire(job: wire::Job) -> Result<Self, String> {
        let tables = job.tables.into_iter().map(Table::from_wire).collect::<Option<_>>();
        let period = if job.period_is_suggested { Period::Suggested } else { Period::Exactly };
        let job = Self {
            trainers: job.trainers,
            seed: job.seed,
            tables: tables.ok_or("a table is of a kind that this release does not know")?,
            checkpoint_period: period(job.period),
            settings: job
                .settings
                .into_iter()
                .map(|setting| (setting.name, setting.value))
                .collect(),
            description: job.description,
        };
        job.validate().map(|()| job)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        self.to_wire().encode_to_vec()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, String> {
        Self::from_wire(wire::Job::decode(bytes).map_err(|error| error.to_string())?)
    }
}

impl Table {
    fn to_wire(&self) -> wire::Table {
        let shape = match self.shape {
            Shape::Dense { len } => table::Shape::DenseLen(len),
            Shape::Sparse { width, rows } => table::Shape::Sparse(table::Sparse { width, rows }),
        };
        let init = match self.init {
            Init::Constant(value) => table::Init::Constant(value),
            Init::Uniform { bound } => table::Init::UniformBound(bound),
            Init::Normal { std } => table::Init::NormalStd(std),
        };
        let optimizer = match self.optimizer {
            Optimizer::Sgd { rate } => table::Optimizer::SgdRate(rate),
            Optimizer::Momentum { rate, momentum } => {
                table::Optimizer::Momentum(table::Momentum { rate, momentum })
            }
            Optimizer::Adagrad { rate, epsilon, initial_accumulator } => {
                table::Optimizer::Adagrad(table::Adagrad { rate, epsilon, initial_accumulator })
            }
            Optimizer::Adam { rate, beta1, beta2, epsilon } => {
                table::Optimizer::Adam(table::Adam { rate, beta1, beta2, epsilon })
            }
        };
        wire::Table {
            name: self.name.clone(),
            shape: Some(shape),
            init: Some(init),
            optimizer: Some(optimizer),
        }
    }

    fn from_wire(table: wire::Table) -> Option<Self> {
        let shape = match table.shape? {
            table::Shape::DenseLen(len) => Shape::Dense { len },
            table::Shape::Sparse(table::Sparse { width, rows }) => Shape::Sparse { width, rows },
        };
        let init = match table.init? {
            table::Init::Constant(value) => Init::Constant(value),
            table::Init::UniformBound(bound) => Init::Uniform { bound },
            table::Init::NormalStd(std) => Init::Normal { std },
        };
        let optimizer = match table.optimizer? {
            table::Optimizer::SgdRate(rate) => Optimizer::Sgd { rate },
            table::Optimizer::Momentum(table::Momentum { rate, momentum }) => {
                Optimizer::Momentum { rate, momentum }
            }
            table::Optimizer::Adagrad(table::Adagrad { rate, epsilon, initial_accumulator }) => {
                Optimizer::Adagrad { rate, epsilon, initial_accumulator }
            }
            table::Optimizer::Adam(table::Adam { rate, beta1, beta2, epsilon }) => {
                Optimizer::Adam { rate, beta1, beta2, epsilon }
            }
        };
        Some(Self { name: table.name, shape, init, optimizer })
    }
}
