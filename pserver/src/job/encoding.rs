//! A job and its parts as protobuf, for claims, pushes and checkpoints.

use prost::Message as _;

use super::{Decay, Hyperparameters, Init, Job, Optimizer, Period, Schedule, Shape, Table};
use crate::Initializer;
use crate::wire::{self, initializer, schedule, table};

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
            period_is_suggested: !matches!(self.checkpoint_period, Period::Exactly(_)),
            period_is_minimum: matches!(self.checkpoint_period, Period::AtLeast(_)),
            settings: self.settings.iter().map(setting).collect(),
            description: self.description.clone(),
        }
    }

    /// Converts a job from protobuf, and validates it.
    pub(crate) fn from_wire(job: wire::Job) -> Result<Self, String> {
        let tables = job.tables.into_iter().map(Table::from_wire).collect::<Option<_>>();
        let period = match (job.period_is_suggested, job.period_is_minimum) {
            (false, _) => Period::Exactly,
            (true, false) => Period::Suggested,
            (true, true) => Period::AtLeast,
        };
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
        job.validate()?;
        Ok(job)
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
        wire::Table {
            name: self.name.clone(),
            shape: Some(shape),
            init: Some(init),
            schedule: (self.schedule != Schedule::default()).then(|| self.schedule.to_wire()),
            admit_after: (self.admit_after != 1).then_some(self.admit_after),
            evict_after: self.evict_after,
            ..self.hyperparameters().to_wire()
        }
    }

    /// `None` if the table's shape, initializer, optimizer or schedule is missing or unknown.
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
        let Hyperparameters { optimizer, l2, clip } = Hyperparameters::from_wire(&table)?;
        let schedule = match table.schedule {
            Some(schedule) => Schedule::from_wire(schedule)?,
            None => Schedule::default(),
        };
        let wire::Table { name, admit_after, evict_after, .. } = table;
        let admit_after = admit_after.unwrap_or(1);
        Some(Self { name, shape, init, optimizer, l2, clip, schedule, admit_after, evict_after })
    }
}

impl Hyperparameters {
    /// A table that has only these fields.
    pub(crate) fn to_wire(self) -> wire::Table {
        let optimizer = match self.optimizer {
            Optimizer::Sgd { rate } => table::Optimizer::SgdRate(rate),
            Optimizer::Momentum { rate, momentum } => {
                table::Optimizer::Momentum(table::Momentum { rate, momentum })
            }
            Optimizer::Adagrad { rate, epsilon, initial_accumulator } => {
                table::Optimizer::Adagrad(table::Adagrad { rate, epsilon, initial_accumulator })
            }
            Optimizer::RowWiseAdagrad { rate, epsilon, initial_accumulator } => {
                table::Optimizer::RowWiseAdagrad(table::Adagrad {
                    rate,
                    epsilon,
                    initial_accumulator,
                })
            }
            Optimizer::Adam { rate, beta1, beta2, epsilon } => {
                table::Optimizer::Adam(table::Adam { rate, beta1, beta2, epsilon })
            }
            Optimizer::Ftrl { rate, beta, l1, l2 } => {
                table::Optimizer::Ftrl(table::Ftrl { rate, beta, l1, l2 })
            }
        };
        wire::Table {
            optimizer: Some(optimizer),
            l2: self.l2,
            clip: self.clip,
            ..Default::default()
        }
    }

    /// `None` if the optimizer is missing or unknown. The caller validates the values.
    pub(crate) fn from_wire(table: &wire::Table) -> Option<Self> {
        let optimizer = match table.optimizer? {
            table::Optimizer::SgdRate(rate) => Optimizer::Sgd { rate },
            table::Optimizer::Momentum(table::Momentum { rate, momentum }) => {
                Optimizer::Momentum { rate, momentum }
            }
            table::Optimizer::Adagrad(table::Adagrad { rate, epsilon, initial_accumulator }) => {
                Optimizer::Adagrad { rate, epsilon, initial_accumulator }
            }
            table::Optimizer::RowWiseAdagrad(table::Adagrad {
                rate,
                epsilon,
                initial_accumulator,
            }) => Optimizer::RowWiseAdagrad { rate, epsilon, initial_accumulator },
            table::Optimizer::Adam(table::Adam { rate, beta1, beta2, epsilon }) => {
                Optimizer::Adam { rate, beta1, beta2, epsilon }
            }
            table::Optimizer::Ftrl(table::Ftrl { rate, beta, l1, l2 }) => {
                Optimizer::Ftrl { rate, beta, l1, l2 }
            }
        };
        Some(Self { optimizer, l2: table.l2, clip: table.clip })
    }
}

impl Initializer {
    pub(crate) fn to_wire(&self) -> wire::Initializer {
        let init = match self.init {
            Init::Constant(value) => initializer::Init::Constant(value),
            Init::Uniform { bound } => initializer::Init::UniformBound(bound),
            Init::Normal { std } => initializer::Init::NormalStd(std),
        };
        wire::Initializer { init: Some(init), seed: self.seed }
    }

    /// `None` if the distribution is missing, unknown or invalid.
    pub(crate) fn from_wire(initializer: wire::Initializer) -> Option<Self> {
        let init = match initializer.init? {
            initializer::Init::Constant(value) => Init::Constant(value),
            initializer::Init::UniformBound(bound) => Init::Uniform { bound },
            initializer::Init::NormalStd(std) => Init::Normal { std },
        };
        init.problem().is_none().then_some(Self { init, seed: initializer.seed })
    }
}

impl Schedule {
    fn to_wire(&self) -> wire::Schedule {
        let point = |steps, factor| schedule::Point { steps, factor };
        let decay = match self.decay {
            Decay::None => schedule::Decay::Constant(schedule::Constant {}),
            Decay::Steps(ref changes) => schedule::Decay::Steps(schedule::Points {
                points: changes.iter().map(|&(step, factor)| point(step, factor)).collect(),
            }),
            Decay::Exponential { factor, steps } => {
                schedule::Decay::Exponential(point(steps, factor))
            }
            Decay::InverseSqrt { steps } => schedule::Decay::InverseSqrtSteps(steps),
            Decay::Linear { steps, floor } => schedule::Decay::Linear(point(steps, floor)),
            Decay::Cosine { steps, floor } => schedule::Decay::Cosine(point(steps, floor)),
        };
        wire::Schedule { warmup: self.warmup, decay: Some(decay) }
    }

    fn from_wire(schedule: wire::Schedule) -> Option<Self> {
        use schedule::Point;
        let decay = match schedule.decay? {
            schedule::Decay::Constant(_) => Decay::None,
            schedule::Decay::Steps(changes) => {
                Decay::Steps(changes.points.iter().map(|at| (at.steps, at.factor)).collect())
            }
            schedule::Decay::Exponential(Point { steps, factor }) => {
                Decay::Exponential { factor, steps }
            }
            schedule::Decay::InverseSqrtSteps(steps) => Decay::InverseSqrt { steps },
            schedule::Decay::Linear(Point { steps, factor }) => {
                Decay::Linear { steps, floor: factor }
            }
            schedule::Decay::Cosine(Point { steps, factor }) => {
                Decay::Cosine { steps, floor: factor }
            }
        };
        Some(Self { warmup: schedule.warmup, decay })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_of_a_table_survives_encoding() {
        let (steps, floor) = (9, 0.25);
        let ftrl = Optimizer::Ftrl { rate: 1.0, beta: 2.0, l1: 3.0, l2: 4.0 };
        let plain =
            Table::new("w", Shape::Sparse { width: 1, rows: None }, Init::Constant(0.0), ftrl);
        let plain = Table { admit_after: 7, evict_after: Some(8), ..plain };
        for decay in [
            Decay::None,
            Decay::Steps(Vec::new()),
            Decay::Steps(vec![(3, 0.5), (4, 0.0)]),
            Decay::Exponential { factor: 0.5, steps },
            Decay::InverseSqrt { steps },
            Decay::Linear { steps, floor },
            Decay::Cosine { steps, floor },
        ] {
            let schedule = Schedule { warmup: 2, decay };
            let job =
                Job::new(1, vec![Table { l2: 5.0, clip: Some(6.0), schedule, ..plain.clone() }]);
            assert_eq!(Job::decode(&job.encode()), Ok(job));
        }
    }
}
