//! Turns errors into the package's exceptions, with the command line's messages.

use std::fmt::Display;

use outrigger_cluster::Failure;
use pyo3::{PyErr, PyResult, import_exception};

import_exception!(outrigger._errors, FatalError);
import_exception!(outrigger._errors, Restart);
import_exception!(outrigger._errors, TransientError);
import_exception!(outrigger._errors, UsageError);

pub fn usage(line: impl Display) -> PyErr {
    UsageError::new_err(line.to_string())
}

/// Converts the error of a result into the Python exception for its severity.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Failure> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|failure| match failure.status() {
            2 => UsageError::new_err(failure.to_string()),
            3 => FatalError::new_err(failure.to_string()),
            _ => TransientError::new_err(failure.to_string()),
        })
    }
}

impl<T> OrRaise<T> for Result<T, outrigger_pserver::Error> {
    fn or_raise(self) -> PyResult<T> {
        match self {
            Err(error @ outrigger_pserver::Error::StartOver) => {
                Err(Restart::new_err(error.to_string()))
            }
            other => other.map_err(Failure::from).or_raise(),
        }
    }
}

impl<T> OrRaise<T> for Result<T, outrigger_transport::Error> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(Failure::from).or_raise()
    }
}
