//! Turns a request's bytes into those of its response. No I/O, no clock.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use httparse::{Request, Status};
use outrigger_transport::Secret;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::registry::Registry;

/// The purpose for which the scrape token is derived from the job's token.
const TOKEN_PURPOSE: &str = "read metrics";
/// The most bytes in a request's line and headers.
pub const MAX_REQUEST: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const OPEN_METRICS: &str = "application/openmetrics-text";
const OPEN_METRICS_CONTENT_TYPE: &str =
    "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The `/metrics` endpoint: checks a request and its token, and encodes the registry.
pub struct Endpoint {
    registry: Arc<Mutex<Registry>>,
    /// The job's secret. If there is one, every request needs the token that is derived from it.
    secret: Option<Secret>,
}

/// A complete HTTP response, ready to be written.
pub struct Response {
    pub bytes: Vec<u8>,
    pub kind: ResponseKind,
}

/// What a response says about its request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResponseKind {
    Served,
    Unauthorized,
    BadRequest,
}

/// The token with which a scraper reads the metrics of the job that has `secret`.
pub fn scrape_token(secret: &Secret) -> String {
    secret.derive_token(TOKEN_PURPOSE)
}

/// Whether an `Authorization` header holds the [`scrape_token`] of `secret`.
pub fn has_scrape_token(secret: &Secret, authorization: &[u8]) -> bool {
    has_bearer_token(secret, TOKEN_PURPOSE, authorization)
}

/// Whether an `Authorization` header holds the token that `secret` derives for `purpose`.
pub fn has_bearer_token(secret: &Secret, purpose: &str, authorization: &[u8]) -> bool {
    authorization.split_at_checked("Bearer ".len()).is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case(b"Bearer ") && secret.has_derived(purpose, token.trim_ascii())
    })
}

/// Encodes the metrics in the form that an `Accept` header asks for. Returns the content type and
/// the text.
pub fn encode(registry: &Registry, accept: &[u8]) -> Result<(&'static str, String), fmt::Error> {
    let mut body = String::new();
    // Prometheus asks for OpenMetrics. `promtool check metrics` reads only the older form.
    if String::from_utf8_lossy(accept).contains(OPEN_METRICS) {
        text::encode(&mut body, registry)?;
        Ok((OPEN_METRICS_CONTENT_TYPE, body))
    } else {
        prometheus_text::encode(&mut body, registry)?;
        Ok((prometheus_text::CONTENT_TYPE, body))
    }
}

impl Endpoint {
    pub fn new(registry: Arc<Mutex<Registry>>, secret: Option<Secret>) -> Self {
        Self { registry, secret }
    }

    /// The response to the bytes `received` so far, or `None` if the request is incomplete.
    pub fn respond(&self, received: &[u8]) -> Option<Response> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = Request::new(&mut headers);
        Some(match request.parse(&received[..received.len().min(MAX_REQUEST)]) {
            Ok(Status::Complete(_)) => self.answer(&request),
            Ok(Status::Partial) if received.len() < MAX_REQUEST => return None,
            Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => error_response(
                "431 Request Header Fields Too Large",
                "",
                "send at most 8 KiB in 64 headers",
            ),
            Err(_) => error_response("400 Bad Request", "", "this port speaks plain HTTP"),
        })
    }

    fn answer(&self, request: &Request<'_, '_>) -> Response {
        if !self.is_authorized(header(request, "authorization")) {
            let text = "send the bearer token that `outrigger token --metrics` prints, never the job's own";
            let response = error_response("401 Unauthorized", "WWW-Authenticate: Bearer\r\n", text);
            return Response { kind: ResponseKind::Unauthorized, ..response };
        }
        if !matches!(request.method, Some("GET" | "HEAD")) {
            return error_response("405 Method Not Allowed", "Allow: GET, HEAD\r\n", "use GET");
        }
        if request.path.and_then(|path| path.split('?').next()) != Some("/metrics") {
            return error_response("404 Not Found", "", "the metrics are at /metrics");
        }
        let registry = self.registry.lock().unwrap_or_else(PoisonError::into_inner);
        let Ok((content_type, body)) = encode(&registry, header(request, "accept")) else {
            return error_response(
                "500 Internal Server Error",
                "",
                "the metrics could not be encoded",
            );
        };
        let mut bytes = head("200 OK", "", content_type, body.len());
        if request.method == Some("GET") {
            bytes.extend(body.bytes());
        }
        Response { bytes, kind: ResponseKind::Served }
    }

    fn is_authorized(&self, authorization: &[u8]) -> bool {
        self.secret.as_ref().is_none_or(|secret| has_scrape_token(secret, authorization))
    }
}

/// The value of the header `name`, which is empty if the header is absent.
fn header<'a>(request: &Request<'_, 'a>, name: &str) -> &'a [u8] {
    let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    found.map_or(&[], |header| header.value)
}

fn error_response(status: &str, headers: &str, text: &str) -> Response {
    let mut bytes = head(status, headers, "text/plain; charset=utf-8", text.len() + 1);
    bytes.extend(text.bytes().chain([b'\n']));
    Response { bytes, kind: ResponseKind::BadRequest }
}

/// A response's status line and headers. Each line of `headers` must end in CRLF.
fn head(status: &str, headers: &str, content_type: &str, len: usize) -> Vec<u8> {
    format!(
        "HTTP/1.1 {status}\r\n{headers}Content-Type: {content_type}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n"
    )
    .into()
}

#[cfg(test)]
mod tests {
    use prometheus_client::metrics::counter::ConstCounter;

    use super::*;

    fn respond(token: Option<&str>, request: &str) -> Option<String> {
        let mut registry = Registry::default();
        registry.register("steps", "Steps", ConstCounter::new(3u64));
        let endpoint = Endpoint::new(Arc::new(Mutex::new(registry)), token.map(Secret::new));
        endpoint
            .respond(request.as_bytes())
            .map(|response| String::from_utf8(response.bytes).unwrap())
    }

    #[test]
    fn each_request_gets_its_status_and_a_partial_one_none() {
        let long = format!("GET /metrics HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(MAX_REQUEST));
        let many = format!("GET /metrics HTTP/1.1\r\n{}\r\n", "A: a\r\n".repeat(65));
        for (request, status) in [
            ("GET /metrics?a=b HTTP/1.0\r\n\r\n", "200"),
            ("GET / HTTP/1.1\r\n\r\n", "404"),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
            ("\x16\x03\x01", "400"),
            (&long, "431"),
            (&many, "431"),
        ] {
            assert_eq!(&respond(None, request).unwrap()[9..12], status, "{request:.40}");
        }
        let request = "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n";
        assert!((0..request.len()).all(|len| respond(None, &request[..len]).is_none()));
    }

    #[test]
    fn the_form_is_the_one_that_was_asked_for() {
        let with = |line: &str| respond(None, &format!("{line}\r\n\r\n")).unwrap();
        assert!(
            with("GET /metrics HTTP/1.1").ends_with("# TYPE steps_total counter\nsteps_total 3\n")
        );
        let open =
            with("GET /metrics HTTP/1.1\r\naccept: application/openmetrics-text;version=1.0.0");
        assert!(open.ends_with("# TYPE steps counter\nsteps_total 3\n# EOF\n"), "{open}");
        assert!(with("HEAD /metrics HTTP/1.1").ends_with("close\r\n\r\n"));
    }

    #[test]
    fn no_changed_byte_causes_a_panic_or_makes_a_wrong_token_right() {
        let secret = Secret::new("job");
        let endpoint = Endpoint::new(Arc::default(), Some(secret.clone()));
        let (start, token) =
            ("GET /metrics HTTP/1.1\r\nAuthorization: Bearer ", secret.derive_token(TOKEN_PURPOSE));
        let request = format!("{start}{token}\r\n\r\n").into_bytes();
        for (place, byte) in (0..request.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte)))
        {
            let mut changed = request.clone();
            changed[place] = byte;
            let is_served = endpoint
                .respond(&changed)
                .is_some_and(|response| response.kind == ResponseKind::Served);
            if (start.len()..start.len() + token.len()).contains(&place) {
                assert_eq!(
                    is_served,
                    byte.eq_ignore_ascii_case(&request[place]),
                    "{place}: {byte}"
                );
            }
        }
    }

    #[test]
    fn only_the_derived_token_is_taken() {
        let job = "ab".repeat(32);
        let derive = |token: &str, purpose| Secret::new(token).derive_token(purpose);
        for (authorization, status) in [
            (format!("bearer {}", derive(&job, TOKEN_PURPOSE)), "200"),
            (format!("Bearer {job}"), "401"),
            (format!("Bearer {}", derive("another job", TOKEN_PURPOSE)), "401"),
            (format!("Bearer {}", derive(&job, "another purpose")), "401"),
            ("Bearer ".to_owned(), "401"),
            (String::new(), "401"),
        ] {
            let request =
                format!("GET /metrics HTTP/1.1\r\nAuthorization: {authorization}\r\n\r\n");
            assert_eq!(&respond(Some(&job), &request).unwrap()[9..12], status, "{authorization}");
        }
    }
}
