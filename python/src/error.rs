//! Turns errors into the package's exceptions, with the command line's messages.

use std::fmt::Display;

use outrigger_pserver::{Error, Severity};
use pyo3::{PyErr, PyResult, import_exception};

import_exception!(outrigger._errors, FatalError);
import_exception!(outrigger._errors, Restart);
import_exception!(outrigger._errors, TransientError);
import_exception!(outrigger._errors, UsageError);

pub fn usage(line: impl Display) -> PyErr {
    of_severity(Severity::Usage, line)
}

pub fn of_severity(severity: Severity, line: impl Display) -> PyErr {
    match severity {
        Severity::Transient => TransientError::new_err(line.to_string()),
        Severity::Usage => UsageError::new_err(line.to_string()),
        Severity::Fatal => FatalError::new_err(line.to_string()),
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| match error.into() {
            error @ Error::StartOver => Restart::new_err(error.to_string()),
            error => of_severity(error.severity(), error),
        })
    }
}
