//! Turns a request's bytes into those of its response. No I/O, no clock.

use std::sync::{Arc, Mutex};

use httparse::{Request, Status};
use outrigger_transport::Secret;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::registry::Registry;

use super::{TOKEN_PURPOSE, lock};

/// Of a request's line and headers.
pub const MAX_REQUEST: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const OPEN_METRICS: &str = "application/openmetrics-text";

pub struct Site {
    registry: Arc<Mutex<Registry>>,
    /// The job's. With one, every request needs the token that is derived from it.
    secret: Option<Secret>,
}

pub struct Response {
    pub bytes: Vec<u8>,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Served,
    Unauthorized,
    Mistaken,
}

impl Site {
    pub fn new(registry: Arc<Mutex<Registry>>, secret: Option<Secret>) -> Self {
        Self { registry, secret }
    }

    /// `None` if more of the request is to come.
    pub fn respond(&self, received: &[u8]) -> Option<Response> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = Request::new(&mut headers);
        Some(match request.parse(&received[..received.len().min(MAX_REQUEST)]) {
            Ok(Status::Complete(_)) => self.answer(&request),
            Ok(Status::Partial) if received.len() < MAX_REQUEST => return None,
            Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => mistake(
                "431 Request Header Fields Too Large",
                "",
                "send at most 8 KiB in 64 headers",
            ),
            Err(_) => mistake("400 Bad Request", "", "this port speaks plain HTTP"),
        })
    }

    fn answer(&self, request: &Request<'_, '_>) -> Response {
        if !self.admits(header(request, "authorization")) {
            let text = "send the bearer token that `outrigger token --metrics` prints, never the job's own";
            let response = mistake("401 Unauthorized", "WWW-Authenticate: Bearer\r\n", text);
            return Response { outcome: Outcome::Unauthorized, ..response };
        }
        if !matches!(request.method, Some("GET" | "HEAD")) {
            return mistake("405 Method Not Allowed", "Allow: GET, HEAD\r\n", "use GET");
        }
        if request.path.and_then(|path| path.split('?').next()) != Some("/metrics") {
            return mistake("404 Not Found", "", "the metrics are at /metrics");
        }
        // Prometheus asks for OpenMetrics. `promtool check metrics` reads only the older form.
        let accepted = String::from_utf8_lossy(header(request, "accept"));
        let (registry, mut body) = (lock(&self.registry), String::new());
        let (encoded, kind) = if accepted.contains(OPEN_METRICS) {
            (
                text::encode(&mut body, &registry),
                format!("{OPEN_METRICS}; version=1.0.0; charset=utf-8"),
            )
        } else {
            (prometheus_text::encode(&mut body, &registry), prometheus_text::CONTENT_TYPE.into())
        };
        if encoded.is_err() {
            return mistake("500 Internal Server Error", "", "the metrics could not be encoded");
        }
        let mut bytes = head("200 OK", "", &kind, body.len());
        if request.method == Some("GET") {
            bytes.extend(body.bytes());
        }
        Response { bytes, outcome: Outcome::Served }
    }

    fn admits(&self, authorization: &[u8]) -> bool {
        self.secret.as_ref().is_none_or(|secret| {
            authorization.split_at_checked("Bearer ".len()).is_some_and(|(scheme, token)| {
                scheme.eq_ignore_ascii_case(b"Bearer ")
                    && secret.has_derived(TOKEN_PURPOSE, token.trim_ascii())
            })
        })
    }
}

/// Empty if it is absent.
fn header<'a>(request: &Request<'_, 'a>, name: &str) -> &'a [u8] {
    let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    found.map_or(&[], |header| header.value)
}

fn mistake(status: &str, headers: &str, text: &str) -> Response {
    let mut bytes = head(status, headers, "text/plain; charset=utf-8", text.len() + 1);
    bytes.extend(text.bytes().chain([b'\n']));
    Response { bytes, outcome: Outcome::Mistaken }
}

fn head(status: &str, headers: &str, kind: &str, len: usize) -> Vec<u8> {
    format!(
        "HTTP/1.1 {status}\r\n{headers}Content-Type: {kind}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n"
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
        let site = Site::new(Arc::new(Mutex::new(registry)), token.map(Secret::new));
        site.respond(request.as_bytes()).map(|it| String::from_utf8(it.bytes).unwrap())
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
        let site = Site::new(Arc::default(), Some(secret.clone()));
        let (start, token) =
            ("GET /metrics HTTP/1.1\r\nAuthorization: Bearer ", secret.derive_token(TOKEN_PURPOSE));
        let request = format!("{start}{token}\r\n\r\n").into_bytes();
        for (place, byte) in (0..request.len()).flat_map(|at| (0..=255).map(move |it| (at, it))) {
            let mut changed = request.clone();
            changed[place] = byte;
            let is_served = site.respond(&changed).is_some_and(|it| it.outcome == Outcome::Served);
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
