//! Why a request gets no answer, and the status that says so.

use std::fmt::Display;

use hyper::StatusCode;
use outrigger_trainer::BadRecord;
use outrigger_transport::Setting;
use serde::Serialize;

/// A message is cut to this many characters, since a parser's error may quote the request.
const MAX_MESSAGE: usize = 500;

/// A refused request. Its JSON form is the body of the response.
#[derive(Debug, Serialize)]
pub struct Refusal {
    #[serde(skip)]
    pub status: StatusCode,
    pub error: String,
    /// The index of the record at fault, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, error: impl Display) -> Self {
        let mut error = error.to_string();
        if let Some((cut, _)) = error.char_indices().nth(MAX_MESSAGE) {
            error.replace_range(cut.., "...");
        }
        Self { status, error, instance: None, column: None }
    }

    pub fn bad_record(instance: usize, BadRecord { column, problem }: BadRecord) -> Self {
        let error = format!("instances[{instance}]: {problem}");
        Self { instance: Some(instance), column, ..Self::new(StatusCode::BAD_REQUEST, error) }
    }

    pub fn too_large(problem: impl Display, limit: Setting) -> Self {
        let error = format!("{problem}; split the request, or raise {limit}");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, error)
    }

    /// The same request may well succeed later, or on another server.
    pub fn busy(reason: impl Display) -> Self {
        let error = format!("the server is busy: {reason}; try again");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }

    /// The fault is the server's.
    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn no_checkpoint() -> Self {
        let error =
            "no checkpoint of the job has been loaded yet; try again, or see the server's log";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }

    pub fn overwritten() -> Self {
        Self::internal(
            "the model's file has been written to while its tables are read from it; start the \
             server again, and in future rename a new file into its place",
        )
    }
}
