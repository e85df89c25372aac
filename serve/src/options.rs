//! What a server is told at its start.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use outrigger_transport::Secret;

/// Where and how to serve.
#[derive(Clone, Debug)]
pub struct Options {
    /// The address to listen on.
    pub address: SocketAddr,
    /// The job's secret, from which the callers' tokens are derived. Without one, anyone may call.
    pub secret: Option<Secret>,
    /// The model's name in URLs.
    pub name: String,
    /// With more than two classes, answer with each one's probability instead of the best label.
    pub has_probabilities: bool,
    /// The threads that score, each one request at a time.
    pub threads: NonZeroUsize,
    /// The limits past which requests are refused.
    pub limits: Limits,
}

/// The limits on size, load and time.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most bytes in a request's body.
    pub max_body: u32,
    /// The most records in a request.
    pub max_records: NonZeroUsize,
    /// The most connections that ask for scores.
    pub max_connections: NonZeroUsize,
    /// The most requests that wait for a scoring thread.
    pub max_queue: NonZeroUsize,
    /// The longest time from a request's headers to its answer.
    pub request_timeout: Duration,
    /// How long a connection may take to read an answer and to send the next request's headers.
    pub idle_timeout: Duration,
}
