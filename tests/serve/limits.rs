//! The limits on size, load and time.

use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{ONE_RECORD, ONE_SCORE, PREDICT, Server, head, linear_model};
use crate::Workspace;
use crate::watched::eventually;

/// A request of `count` records, each of which scores 2.25.
fn many_records(count: usize) -> String {
    format!(r#"{{"instances": [{}]}}"#, vec![r#"{"a": 3, "b": 4}"#; count].join(","))
}

#[test]
fn a_request_may_be_as_large_as_the_limits_and_no_larger() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure --max_body 100 --max_records 3");
    let mut client = server.connect();
    assert_eq!(client.post(&format!("{ONE_RECORD:100}")).body, ONE_SCORE);
    assert_eq!(client.post(&many_records(3)).status, 200);
    client.post(&many_records(4)).assert_refused(413, "more than 3 records");

    // The refusal does not wait for the body.
    client.send(&head(PREDICT, "", 101));
    client
        .response()
        .assert_refused(413, "more than 100 bytes; split the request, or raise --max_body");
    client.assert_closed();
    // A client that reads only after it has sent everything gets the refusal too.
    server.connect().post(&" ".repeat(8 << 20)).assert_refused(413, "100 bytes");

    for (padding, status) in [(67, 200), (68, 413)] {
        let mut client = server.connect();
        client.send(&format!(
            "{PREDICT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n\
             21\r\n{ONE_RECORD}\r\n{padding:x}\r\n{:padding$}\r\n0\r\n\r\n",
            ""
        ));
        assert_eq!(client.response().status, status);
    }
    let long_header = format!("A: {}\r\n", "a".repeat(100_000));
    assert_eq!(server.connect().call("GET /", &long_header, "").status, 431);
}

#[test]
fn a_stalled_connection_is_closed() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure --request_timeout 0.2");
    let mut client = server.connect();
    client.send(&(head(PREDICT, "", 100) + "{"));
    client.response().assert_refused(408, "did not arrive within 200ms");
    client.assert_closed();

    let server = Server::start(&workspace, "--insecure --idle_timeout 0.2");
    server.connect().assert_closed();
}

#[test]
fn a_request_that_is_not_scored_in_time_is_refused() {
    // The request takes 10 billion multiplications, which no core does in the time.
    let model = r#"
        layer = [
            { name = "first", kind = "dense", input = "numbers", width = 1000 },
            { name = "second", kind = "dense", input = "first", width = 1000 },
            { name = "score", kind = "dense", input = "second", width = 1 },
        ]
        loss = { kind = "squared_error", input = "score" }
        optimizer = { kind = "sgd", rate = 0.1 }"#;
    let workspace =
        Workspace::new(&[("train.csv", "a,b,y\n1,2,0.5\n3,4,7\n"), ("slow.toml", model)]);
    workspace
        .run("train --config slow.toml --train_data train.csv --save_dir out --num_passes 0 --json")
        .json();
    let server = Server::start(&workspace, "--insecure --request_timeout 0.02");
    let request = many_records(10_000);
    // On a busy machine, the body itself may be late.
    let response = eventually("the body to arrive in time", || {
        Some(server.connect().post(&request)).filter(|response| response.status != 408)
    });
    response.assert_refused(503, "no scores within 20ms");
}

#[test]
fn a_server_that_is_full_of_callers_refuses_more_but_answers_health_checks() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure --max_connections 2");
    let [mut first, mut second] = [server.connect(), server.connect()];
    assert_eq!([first.post(ONE_RECORD).body, second.post(ONE_RECORD).body], [ONE_SCORE; 2]);
    let third = server.connect().post(ONE_RECORD);
    third.assert_refused(503, "it has 2 connections");
    assert!(third.head.contains("retry-after: 1"));
    assert_eq!(server.connect().call("GET /v1/models/model", "", "").status, 200);

    // Connections that ask for nothing push out only each other.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let mut silent = Vec::from_iter((0..1025).map(|_| server.connect()));
    silent[0].assert_closed();
    assert_eq!(first.post(ONE_RECORD).body, ONE_SCORE);

    drop(second);
    eventually("room", || (server.connect().post(ONE_RECORD).body == ONE_SCORE).then_some(()));
}

#[test]
fn past_the_queues_limit_a_request_is_refused_and_the_others_are_answered() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure --threads 1 --max_queue 1");
    let request = many_records(5000);
    let answer = format!(r#"{{"predictions":[{}],"step":null}}"#, ["2.25"; 5000].join(","));
    eventually("a refusal", || {
        let responses = thread::scope(|scope| {
            let clients = [(); 8].map(|()| server.connect());
            let calls = clients.map(|mut client| {
                let request = &request;
                scope.spawn(move || {
                    let (start, response) = (Instant::now(), client.post(request));
                    if response.status == 503 {
                        // The connection stays open, but a caller that comes straight back waits.
                        assert_eq!(client.call("GET /", "", "").status, 200);
                        assert!(start.elapsed() >= Duration::from_millis(100));
                    }
                    response
                })
            });
            calls.map(|call| call.join().unwrap())
        });
        let refused = Vec::from_iter(responses.iter().filter(|response| response.body != answer));
        refused.iter().for_each(|response| response.assert_refused(503, "its queue is full"));
        assert!(refused.len() < responses.len());
        (!refused.is_empty()).then_some(())
    });
    assert_eq!(server.connect().post(ONE_RECORD).body, ONE_SCORE);
}

#[test]
fn unfinished_bodies_take_no_more_than_their_share_of_memory() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure --request_timeout 60");
    let all_but_a_byte = head(PREDICT, "", 4 << 20) + &" ".repeat((4 << 20) - 1);
    // Sixteen of these fill the memory, so one of seventeen must be refused.
    let mut stalled = [(); 17].map(|()| server.connect());
    stalled.iter_mut().for_each(|client| client.send(&all_but_a_byte));
    let refusals = || server.metric(r#"requests_total{code="503"}"#);
    eventually("a refusal", || (refusals() >= 1.0).then_some(()));
    drop(stalled);
    // Their memory is free again afterwards.
    eventually("the connections to close", || (server.metric("connections") == 1.0).then_some(()));
    let (mut client, largest) =
        (server.connect(), format!("{}{ONE_RECORD}", " ".repeat((4 << 20) - 33)));
    assert_eq!(client.post(&largest).body, ONE_SCORE);
}
