//! Answers each HTTP request: finds its route, checks its token, and reads its body.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{Method, Request, StatusCode};
use outrigger_cluster::Failure;
use outrigger_cluster::metrics::{encode, has_bearer_token, has_scrape_token};
use outrigger_transport::{Secret, Setting};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::connections::Connection;
use crate::memory::{CountedBytes, MemoryBudget};
use crate::metrics::Metrics;
use crate::options::Options;
use crate::queue::Queue;
use crate::refusal::Refusal;
use crate::snapshot::CurrentSnapshot;

const MAX_BODY: Setting = Setting("max_body");
/// The purpose for which the callers' token is derived from the job's token.
const TOKEN_PURPOSE: &str = "score records";
/// All bodies together may take as much memory as this many of the largest, or [`MIN_BODY_MEMORY`].
const LARGEST_BODIES: usize = 16;
const MIN_BODY_MEMORY: usize = 64 << 20;
/// The least time between two log lines about the server's own errors.
const ERROR_PERIOD: Duration = Duration::from_secs(10);
const JSON: &str = "application/json";

type Response = hyper::Response<Full<Bytes>>;

/// The token with which a caller asks for scores from a server that has the job's `secret`.
pub fn bearer_token(secret: &Secret) -> String {
    secret.derive_token(TOKEN_PURPOSE)
}

/// Everything that answers requests. All connections share it.
pub struct Routes {
    pub options: Options,
    pub metrics: Arc<Metrics>,
    snapshot: Arc<CurrentSnapshot>,
    queue: Queue,
    memory: MemoryBudget,
    next_error_line: Mutex<Instant>,
}

/// What a path asks for.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Liveness,
    Readiness,
    ModelList,
    Predict,
    Metrics,
}

impl Routes {
    /// Also starts the scoring threads.
    pub fn new(
        snapshot: Arc<CurrentSnapshot>,
        metrics: Metrics,
        options: Options,
    ) -> Result<Self, Failure> {
        let metrics = Arc::new(metrics);
        let memory = MIN_BODY_MEMORY.max(LARGEST_BODIES * options.limits.max_body as usize);
        Ok(Self {
            queue: Queue::start(&options, &metrics)?,
            snapshot,
            memory: MemoryBudget::new(memory),
            next_error_line: Mutex::new(Instant::now()),
            options,
            metrics,
        })
    }

    pub async fn respond(&self, request: Request<Incoming>, connection: &Connection) -> Response {
        connection.resumed().await;
        let start = Instant::now();
        let route = match self.route(request.uri().path()) {
            Ok(route) => route,
            Err(refusal) => return closing(self.refuse(refusal)),
        };
        let (is_allowed, allowed) = match route {
            Route::Predict => (request.method() == Method::POST, "POST"),
            _ => (matches!(*request.method(), Method::GET | Method::HEAD), "GET, HEAD"),
        };
        if !is_allowed {
            let refusal = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("use {allowed}"));
            return closing(with_header(self.refuse(refusal), header::ALLOW, allowed));
        }
        let response = match self.check_token(route, &request) {
            Ok(()) => self.serve(route, request, connection, start).await,
            Err(refusal) => closing(self.refuse(refusal)),
        };
        if route == Route::Predict {
            self.metrics.requests(response.status()).inc();
        }
        response
    }

    fn route(&self, path: &str) -> Result<Route, Refusal> {
        let name = &*self.options.name;
        let after_name = path.strip_prefix("/v1/models/").and_then(|rest| rest.strip_prefix(name));
        match (path, after_name) {
            (_, Some(":predict")) => Ok(Route::Predict),
            (_, Some("")) => Ok(Route::Readiness),
            ("/", _) => Ok(Route::Liveness),
            ("/v1/models" | "/v1/models/", _) => Ok(Route::ModelList),
            ("/metrics", _) => Ok(Route::Metrics),
            _ => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "no such model or path; GET /v1/models gives the name for POST \
                 /v1/models/NAME:predict",
            )),
        }
    }

    fn check_token(&self, route: Route, request: &Request<Incoming>) -> Result<(), Refusal> {
        let Some(secret) = &self.options.secret else { return Ok(()) };
        let authorization = header_value(request, header::AUTHORIZATION);
        let (is_right, kind) = match route {
            Route::Liveness | Route::Readiness => return Ok(()),
            Route::Metrics => (has_scrape_token(secret, authorization), Setting("metrics")),
            Route::ModelList | Route::Predict => {
                (has_bearer_token(secret, TOKEN_PURPOSE, authorization), Setting("serve"))
            }
        };
        if is_right {
            return Ok(());
        }
        let error = format!(
            "send the bearer token that `outrigger token {kind}` prints, never the job's own"
        );
        Err(Refusal::new(StatusCode::UNAUTHORIZED, error))
    }

    /// Answers a request whose method and token are right, and whose headers came at `start`.
    async fn serve(
        &self,
        route: Route,
        request: Request<Incoming>,
        connection: &Connection,
        start: Instant,
    ) -> Response {
        let name = &self.options.name;
        let object = match route {
            Route::Liveness => json!({"status": "alive"}),
            Route::Readiness => match self.snapshot.get() {
                None => return self.refuse(Refusal::no_checkpoint()),
                Some(snapshot) if snapshot.is_overwritten() => {
                    let status = StatusCode::SERVICE_UNAVAILABLE;
                    return self.refuse(Refusal { status, ..Refusal::overwritten() });
                }
                Some(_) => json!({"name": name, "ready": true}),
            },
            Route::ModelList => json!({"models": [name]}),
            Route::Predict => return self.predict(request.into_body(), connection, start).await,
            Route::Metrics => {
                let accept = header_value(&request, header::ACCEPT);
                return match encode(&self.metrics.registry, accept) {
                    Ok((content_type, text)) => response(content_type, text.into()),
                    Err(error) => self.refuse(Refusal::internal(error)),
                };
            }
        };
        response(JSON, object.to_string().into())
    }

    async fn predict(&self, body: Incoming, connection: &Connection, start: Instant) -> Response {
        let timeout = self.options.limits.request_timeout;
        let deadline = start + timeout;
        let read = async {
            connection.admit()?;
            timeout_at(deadline, self.read(body)).await.unwrap_or_else(|_| {
                let error = format!("the body did not arrive within {timeout:?}");
                Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, error))
            })
        };
        let body = match read.await {
            Ok(body) => body,
            Err(refusal) => return closing(self.refuse(refusal)),
        };
        let Some(snapshot) = self.snapshot.get() else {
            return self.refuse(Refusal::no_checkpoint());
        };
        let Some(place) = self.queue.free_place() else {
            connection.pause();
            return self.refuse(Refusal::busy("its queue is full"));
        };
        match timeout_at(deadline, self.queue.score(place, snapshot, body)).await {
            Ok(Ok(answer)) => {
                self.metrics.request_seconds.observe(start.elapsed().as_secs_f64());
                response(JSON, Bytes::from_owner(answer))
            }
            Ok(Err(refusal)) => self.refuse(refusal),
            Err(_) => self.refuse(Refusal::busy(format!("it had no scores within {timeout:?}"))),
        }
    }

    async fn read(&self, mut body: Incoming) -> Result<CountedBytes, Refusal> {
        let limit = self.options.limits.max_body as usize;
        let too_large =
            || Refusal::too_large(format!("the body has more than {limit} bytes"), MAX_BODY);
        let max_len = body.size_hint().exact().map_or(limit, |announced| announced as usize);
        if max_len > limit {
            return Err(too_large());
        }
        let mut bytes = self.memory.empty_buffer();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, error))?;
            let Some(data) = frame.data_ref() else { continue };
            if bytes.as_ref().len() + data.len() > limit {
                return Err(too_large());
            }
            bytes.append(data, max_len)?;
        }
        Ok(bytes)
    }

    fn refuse(&self, refusal: Refusal) -> Response {
        let body = serde_json::to_vec(&refusal).expect("a refusal has only names for keys");
        let mut refused = response(JSON, body.into());
        *refused.status_mut() = refusal.status;
        match refusal.status {
            StatusCode::UNAUTHORIZED => with_header(refused, header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::SERVICE_UNAVAILABLE => with_header(refused, header::RETRY_AFTER, "1"),
            StatusCode::INTERNAL_SERVER_ERROR => {
                self.log_error(&refusal.error);
                refused
            }
            _ => refused,
        }
    }

    fn log_error(&self, error: &str) {
        let mut next = self.next_error_line.lock().unwrap_or_else(PoisonError::into_inner);
        if Instant::now() >= *next {
            *next = Instant::now() + ERROR_PERIOD;
            tracing::error!("a request failed: {error}");
        }
    }
}

/// The value of the header `name`, which is empty if the header is absent.
fn header_value(request: &Request<Incoming>, name: HeaderName) -> &[u8] {
    request.headers().get(name).map_or(&[], HeaderValue::as_bytes)
}

fn response(content_type: &'static str, body: Bytes) -> Response {
    with_header(Response::new(Full::new(body)), header::CONTENT_TYPE, content_type)
}

fn with_header(mut response: Response, name: HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

/// Ends the connection after this response, since the request's body has not been read.
fn closing(response: Response) -> Response {
    with_header(response, header::CONNECTION, "close")
}
