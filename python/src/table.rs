//! Converts the package's tables, optimizers and initial values, which `outrigger/_tables.py` defines.

use outrigger_pserver::{Decay, Hyperparameters, Init, Optimizer, Schedule, Shape, Table};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::usage;

/// Reads the fields of one of the package's dataclasses. Errors name the table that it belongs to.
struct Fields<'a, 'py> {
    table: &'a str,
    object: Bound<'py, PyAny>,
}

pub fn read(name: &str, object: Bound<'_, PyAny>) -> PyResult<Table> {
    let fields = Fields { table: name, object };
    let shape = if fields.is_instance_of("Sparse")? {
        Shape::Sparse { width: fields.get("width")?, rows: None }
    } else {
        Shape::Dense { len: fields.get("_size")? }
    };
    let optimizer = fields.nested("optimizer")?;
    let mut table = Table::new(name, shape, fields.nested("init")?.init()?, optimizer.optimizer()?);
    table.l2 = optimizer.get("weight_decay")?;
    table.clip = optimizer.get("clip_value")?;
    table.schedule = optimizer.nested("schedule")?.schedule()?;
    if fields.is_instance_of("Sparse")? {
        table.admit_after = fields.get("admit_after")?;
        table.evict_after = fields.get("evict_after")?;
    }
    Ok(table)
}

/// Reads the optimizer that one step gives for `table`. Its schedule is ignored.
pub fn read_hyperparameters(table: &Table, object: Bound<'_, PyAny>) -> PyResult<Hyperparameters> {
    let fields = Fields { table: &table.name, object };
    let mut values = table.hyperparameters();
    values.optimizer = match (table.optimizer, fields.optimizer()?) {
        (Optimizer::Momentum { .. }, Optimizer::Sgd { rate }) => {
            Optimizer::Momentum { rate, momentum: 0.0 }
        }
        (_, given) => given,
    };
    values.l2 = fields.get("weight_decay")?;
    values.clip = fields.get("clip_value")?;
    Ok(values)
}

/// Reads initial values. `table` names their table in an error.
pub fn read_init(table: &str, object: Bound<'_, PyAny>) -> PyResult<Init> {
    Fields { table, object }.init()
}

/// The inverse of [`read_init`].
pub fn init_to_python(py: Python<'_>, init: Init) -> PyResult<Bound<'_, PyAny>> {
    match init {
        Init::Constant(value) => Ok(value.into_pyobject(py)?.into_any()),
        Init::Uniform { bound } => class(py, "Uniform")?.call1((bound,)),
        Init::Normal { std } => class(py, "Normal")?.call1((std,)),
        other => Err(usage(format_args!("Python has no initial values like {other:?}"))),
    }
}

/// The class of this name in `outrigger._tables`.
fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module =
        MODULE.get_or_try_init(py, || py.import("outrigger._tables").map(Bound::unbind))?;
    module.bind(py).getattr(name)
}

impl<'py> Fields<'_, 'py> {
    fn init(&self) -> PyResult<Init> {
        Ok(if self.is_instance_of("Normal")? {
            Init::Normal { std: self.get("std")? }
        } else if self.is_instance_of("Uniform")? {
            Init::Uniform { bound: self.get("bound")? }
        } else {
            let value = self.object.extract();
            Init::Constant(value.map_err(|_| self.refuse("init", "a number, Normal or Uniform"))?)
        })
    }

    fn optimizer(&self) -> PyResult<Optimizer> {
        Ok(if self.is_instance_of("SGD")? {
            match self.get("momentum")? {
                0.0 => Optimizer::Sgd { rate: self.get("lr")? },
                momentum => Optimizer::Momentum { rate: self.get("lr")?, momentum },
            }
        } else if self.is_instance_of("Adagrad")? {
            Optimizer::Adagrad {
                rate: self.get("lr")?,
                epsilon: self.get("eps")?,
                initial_accumulator: self.get("initial_accumulator_value")?,
            }
        } else if self.is_instance_of("RowWiseAdagrad")? {
            Optimizer::RowWiseAdagrad {
                rate: self.get("lr")?,
                epsilon: self.get("eps")?,
                initial_accumulator: self.get("initial_accumulator_value")?,
            }
        } else if self.is_instance_of("Adam")? {
            let [beta1, beta2] = self.get("betas")?;
            Optimizer::Adam { rate: self.get("lr")?, beta1, beta2, epsilon: self.get("eps")? }
        } else if self.is_instance_of("FTRL")? {
            let (rate, beta) = (self.get("lr")?, self.get("beta")?);
            Optimizer::Ftrl { rate, beta, l1: self.get("l1")?, l2: self.get("l2")? }
        } else {
            return Err(
                self.refuse("optimizer", "outrigger's SGD, Adagrad, RowWiseAdagrad, Adam or FTRL")
            );
        })
    }

    fn schedule(&self) -> PyResult<Schedule> {
        if !self.is_instance_of("Schedule")? {
            return Err(self.refuse("schedule", "an outrigger.Schedule"));
        }
        let (steps, floor) = (self.get("steps")?, self.get("floor")?);
        let kind = self.nested("kind")?;
        let decay = match kind.object.extract::<String>().unwrap_or_default().as_str() {
            "constant" => Decay::None,
            "steps" => Decay::Steps(self.get("at")?),
            "exponential" => Decay::Exponential { factor: self.get("factor")?, steps },
            "inverse_sqrt" => Decay::InverseSqrt { steps },
            "linear" => Decay::Linear { steps, floor },
            "cosine" => Decay::Cosine { steps, floor },
            _ => {
                let kinds = "constant, steps, exponential, inverse_sqrt, linear or cosine";
                return Err(kind.refuse("schedule's kind", kinds));
            }
        };
        Ok(Schedule { warmup: self.get("warmup")?, decay })
    }

    /// Whether the object is an instance of this class of `outrigger._tables`.
    fn is_instance_of(&self, name: &str) -> PyResult<bool> {
        self.object.is_instance(&class(self.object.py(), name)?)
    }

    fn nested(&self, name: &str) -> PyResult<Self> {
        Ok(Self { table: self.table, object: self.object.getattr(name)? })
    }

    fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        let value = self.object.getattr(name)?;
        value.extract::<T>().map_err(|cause| {
            let (table, cause) = (self.table, cause.into().into_value(value.py()));
            usage(format_args!("table {table:?}: its {name} cannot be {value:?}: {cause}"))
        })
    }

    /// The error for an object that is none of `choices`.
    fn refuse(&self, what: &str, choices: &str) -> PyErr {
        let Self { table, object } = self;
        usage(format_args!("table {table:?}: its {what} must be {choices}, not {object:?}"))
    }
}
