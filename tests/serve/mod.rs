//! `outrigger serve`, as a real process on a real socket.

mod limits;
mod records;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::Workspace;
use crate::watched::{Watched, outrigger, signal};

const PREDICT: &str = "POST /v1/models/model:predict";
const TIMEOUT: Duration = Duration::from_secs(45);
/// A request to the model of [`linear_model`], and its answer.
const ONE_RECORD: &str = r#"{"instances": [{"a": 3, "b": 4}]}"#;
const ONE_SCORE: &str = r#"{"predictions":[2.25],"step":null}"#;

struct Server {
    process: Watched,
    address: String,
}

/// One connection, which is kept open between requests.
struct Client(BufReader<TcpStream>);

struct Response {
    status: u16,
    /// The status line and the headers, in lower case.
    head: String,
    body: String,
}

/// A model that predicts `2a - b + 0.25`.
fn linear_model() -> Workspace {
    let workspace = Workspace::new(&[("train.csv", "a,b,price\n1,2,0.5\n3,4,7\n")]);
    workspace.load("linear", &[2.0, -1.0], &[0.25]);
    workspace
}

impl Server {
    fn start(workspace: &Workspace, flags: &str) -> Self {
        let arguments = format!("serve --model out --port 0 {flags}");
        let process = Watched::start(outrigger(arguments.trim_end()).current_dir(&workspace.0));
        let mut log = Vec::new();
        while let Ok(line) = process.log.recv_timeout(TIMEOUT) {
            if let Some((_, url)) = line.split_once("serving at http://") {
                return Self { address: url.split('/').next().unwrap().to_owned(), process };
            }
            log.push(line);
        }
        panic!("the server did not start: {log:?}");
    }

    fn connect(&self) -> Client {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Client(BufReader::new(stream))
    }

    /// The value of the series `name`, which is written without its prefix.
    fn metric(&self, name: &str) -> f64 {
        let metrics = self.connect().call("GET /metrics", "", "").body;
        let prefix = format!("outrigger_serve_{name} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap_or_else(|| panic!("{name} is not in {metrics}")).parse().unwrap()
    }
}

impl Client {
    fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// Each line of `headers` must end in CRLF.
    fn call(&mut self, method_and_path: &str, headers: &str, body: &str) -> Response {
        self.send(&(head(method_and_path, headers, body.len()) + body));
        self.response()
    }

    fn post(&mut self, body: &str) -> Response {
        self.call(PREDICT, "", body)
    }

    /// The predictions for some records, which must be accepted.
    #[track_caller]
    fn predict(&mut self, records: &[Value]) -> Vec<Value> {
        let response = self.post(&json!({"instances": records}).to_string());
        assert_eq!(response.status, 200, "{}", response.body);
        serde_json::from_value(response.json()["predictions"].take()).unwrap()
    }

    fn response(&mut self) -> Response {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(self.0.read_line(&mut head).unwrap(), 0, "closed after {head:?}");
        }
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body).unwrap();
        Response { status: head[9..12].parse().unwrap(), head, body: body.try_into().unwrap() }
    }

    /// Waits for the server to close the connection.
    #[track_caller]
    fn assert_closed(&mut self) {
        assert_eq!(self.0.read(&mut [0]).unwrap(), 0);
    }
}

fn head(method_and_path: &str, headers: &str, length: usize) -> String {
    format!("{method_and_path} HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {length}\r\n\r\n")
}

impl Response {
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, status: u16, words: &str) {
        assert_eq!(self.status, status, "{}", self.body);
        assert!(self.json()["error"].as_str().unwrap().contains(words), "{}", self.body);
    }
}

#[test]
fn it_speaks_the_v1_protocol_on_loopback() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure --model_name price-1.0");
    assert!(server.address.starts_with("127.0.0.1:"));
    let mut client = server.connect();
    assert_eq!(client.call("GET /", "", "").json(), json!({"status": "alive"}));
    assert_eq!(client.call("GET /v1/models", "", "").json(), json!({"models": ["price-1.0"]}));
    let ready = client.call("GET /v1/models/price-1.0", "", "").json();
    assert_eq!(ready, json!({"name": "price-1.0", "ready": true}));
    let mut post = |body| client.call("POST /v1/models/price-1.0:predict?a=b", "", body).body;
    assert_eq!(
        post(r#"{"id": 7, "instances": [{"a": 1, "b": 2}, {"B": "0.5", "x": {}, "A": true}]}"#),
        r#"{"predictions":[0.25,1.75],"step":null}"#
    );
    assert_eq!(post(r#"{"instances": []}"#), r#"{"predictions":[],"step":null}"#);

    for wrong in [PREDICT, "GET /v1/models/price-1.00", "POST /v1/models/price-1.0:explain"] {
        server.connect().call(wrong, "", "").assert_refused(404, "no such model");
    }
    let get = server.connect().call("GET /v1/models/price-1.0:predict", "", "");
    get.assert_refused(405, "use POST");
    assert!(get.head.contains("allow: post"));

    let port = server.address.split_once(':').unwrap().1;
    let second = workspace.run(&format!("serve --model out --port {port}"));
    second.assert_failed(2, "choose another --port");
}

#[test]
fn scores_and_metrics_each_need_their_own_derived_token_and_health_checks_none() {
    let workspace = linear_model();
    workspace.write("token", "the job's");
    let server = Server::start(&workspace, "--token_file token");
    let bearer = |arguments: &str| {
        format!("Authorization: Bearer {}\r\n", workspace.run(arguments).stdout.trim())
    };
    let headers = [
        String::new(),
        "Authorization: Bearer the job's\r\n".to_owned(),
        bearer("token --serve"),
        bearer("token --metrics --token_file token"),
        bearer("token --serve --token_file token"),
    ];
    for (call, body, expected) in [
        (PREDICT, ONE_RECORD, [401, 401, 401, 401, 200]),
        ("GET /v1/models", "", [401, 401, 401, 401, 200]),
        ("GET /metrics", "", [401, 401, 401, 200, 401]),
        ("GET /v1/models/model", "", [200; 5]),
        ("GET /", "", [200; 5]),
    ] {
        let status = |header: &String| server.connect().call(call, header, body).status;
        assert_eq!(headers.each_ref().map(status), expected, "{call}");
    }
    // Every request needs the token, and not only the first of its connection.
    let mut client = server.connect();
    assert_eq!(client.call(PREDICT, &headers[4], ONE_RECORD).body, ONE_SCORE);
    client.post(ONE_RECORD).assert_refused(401, "`outrigger token --serve`");

    let by_default = Server::start(&workspace, "");
    assert_eq!(by_default.connect().post(ONE_RECORD).status, 401);
    assert_eq!(by_default.connect().call(PREDICT, &headers[2], ONE_RECORD).body, ONE_SCORE);
    // The check comes before the model is opened, so nothing would listen even if it failed.
    workspace.run("serve --model nowhere --host 0.0.0.0").assert_failed(2, "--insecure");
}

#[test]
fn sigterm_lets_the_request_that_has_begun_finish() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure --json");
    let (mut idle, mut busy) = (server.connect(), server.connect());
    assert_eq!(idle.post(ONE_RECORD).body, ONE_SCORE);
    busy.send(&head(PREDICT, "Expect: 100-continue\r\n", ONE_RECORD.len()));
    assert_eq!(busy.response().status, 100);

    assert!(signal("TERM", server.process.process.id()));
    idle.assert_closed();
    while !server.process.log.recv_timeout(TIMEOUT).unwrap().contains("stopping") {}
    busy.send(ONE_RECORD);
    assert_eq!(busy.response().body, ONE_SCORE);
    busy.assert_closed();
    assert_eq!(server.process.end().json(), json!({"requests": 2, "records": 2}));
}
