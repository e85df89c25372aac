//! Connections that are closed, refused or cut off by SIGKILL.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread;

use outrigger_transport::{Disconnect, Error, Message, Options, Secret, blocking};

use crate::case::{Case, Process, report};
use crate::pair::{
    Behaviour, KIB, MIB, Net, TIMEOUT, addresses_and_lens, assert_pattern, buffers, message,
};

/// A body length that is more than any path buffers, so that the transfer cannot finish without
/// both sides.
const HUGE_BODY_LEN: usize = 48 * MIB;
const HUGE_BUFFER_LENS: [usize; 6] = [100, MIB, 0, 3000, 5000, HUGE_BODY_LEN - MIB - 8100];

pub fn what_was_sent_before_a_close_is_delivered(case: &Case) {
    let mut net = Net::pair(case);
    net.sides[0].behaviour = Behaviour::Waiting;
    (0..3).for_each(|seed| net.sides[1].send_pattern(seed, &[4000]));
    net.run_until(|sides| sides[1].flushed && sides[0].announced.is_some());
    net.close_last();
    net.wait(TIMEOUT);
    net.run_until(|_| true);
    assert!(net.sides[0].end.is_none() && net.sides[0].send_failure.is_none());

    net.sides[0].resume();
    net.run_until(|sides| sides[0].end.is_some());
    assert_eq!(net.sides[0].received.len(), 3);
    (0..3).for_each(|seed| assert_pattern(&net.sides[0].received[seed], seed, 4000));
    assert!(matches!(net.sides[0].end, Some(Disconnect::Closed)), "{:?}", net.sides[0].end);
}

fn huge_message(net: &Net) -> Message {
    let block = message(&net.sides[0].pool, 1, &[MIB]).body()[0].clone();
    Message::new(Vec::new(), vec![block; HUGE_BODY_LEN / MIB])
}

pub fn a_closed_channel_hands_back_buffers_that_no_longer_change(case: &Case) {
    let mut net = Net::pair(case);
    net.sides[1].behaviour = Behaviour::Waiting;
    let message = huge_message(&net);
    net.sides[0].send(message);
    net.run_until(|sides| sides[1].announced.is_some());
    let landing = buffers(&net.sides[1].pool, &HUGE_BUFFER_LENS);
    let given = addresses_and_lens(&landing);
    net.sides[1].land(landing);
    net.sides[1].receive_once();

    let mut unfilled = net.close_last();
    assert_eq!(addresses_and_lens(&unfilled), given);
    let mut fronts: Vec<_> =
        unfilled.iter_mut().map(|buffer| buffer.split_to(buffer.len().min(2 * MIB))).collect();
    fronts.iter_mut().for_each(|front| front.fill(0xEE));
    net.run_until(|sides| sides[0].end.is_some());
    assert!(fronts.iter().all(|front| front.iter().all(|&byte| byte == 0xEE)));
}

/// Starts a process that dials this one, plays `part`, and then stands still until it is killed.
fn with_victim(case: &Case, part: impl FnOnce(&mut Net)) -> Option<(Net, Process)> {
    let mut net = Net::new();
    if let Some(address) = case.role() {
        net.dial(case, address.parse().unwrap());
        part(&mut net);
        report("standing still");
        thread::sleep(TIMEOUT);
        return None;
    }
    let mut listener = net.listen(case);
    let victim = case.spawn(listener.address());
    net.accept(&mut *listener);
    Some((net, victim))
}

pub fn a_killed_peer_ends_the_connection(case: &Case) {
    let Some((mut net, victim)) = with_victim(case, |net| {
        net.sides[0].send_pattern(1, &[100 * KIB]);
        net.run_until(|sides| sides[0].flushed);
    }) else {
        return;
    };
    net.run_until(|sides| !sides[0].received.is_empty());
    assert!(net.sides[0].end.is_none());
    victim.kill();
    net.run_until(|sides| sides[0].end.is_some());
    assert_pattern(&net.sides[0].received[0], 1, 100 * KIB);
}

pub fn a_peer_killed_in_mid_transfer_leaves_the_landing_buffers(case: &Case) {
    let Some((mut net, victim)) = with_victim(case, |net| {
        let message = huge_message(net);
        net.sides[0].send(message);
        net.run_until(|sides| sides[0].flushed);
    }) else {
        return;
    };
    net.sides[0].behaviour = Behaviour::Waiting;
    net.run_until(|sides| sides[0].announced.is_some());
    let landing = buffers(&net.sides[0].pool, &HUGE_BUFFER_LENS);
    let given = addresses_and_lens(&landing);
    net.sides[0].land(landing);
    net.sides[0].behaviour = Behaviour::Away;
    let before = net.sides[0].activity;
    net.run_until(|sides| {
        while sides[0].activity < before + 2 && sides[0].receive_once() {}
        sides[0].activity == before + 2
    });
    victim.kill();

    net.sides[0].resume();
    net.run_until(|sides| sides[0].end.is_some());
    assert!(net.sides[0].received.is_empty());
    assert_eq!(addresses_and_lens(&net.close_last()), given);
}

pub fn a_receiver_killed_in_mid_transfer_frees_the_sent_buffers(case: &Case) {
    let Some((mut net, mut victim)) = with_victim(case, |net| {
        net.sides[0].behaviour = Behaviour::Waiting;
        net.sides[0].heartbeat();
        net.run_until(|sides| sides[0].announced.is_some());
        let landing = buffers(&net.sides[0].pool, &HUGE_BUFFER_LENS);
        net.sides[0].land(landing);
        net.sides[0].receive_once();
    }) else {
        return;
    };
    let message = huge_message(&net);
    let block = message.body()[0].clone();
    net.sides[0].send(message);
    net.run_until(|sides| sides[0].activity > 0);
    assert_eq!(victim.next_report(), "standing still");
    victim.kill();

    net.run_until(|sides| sides[0].end.is_some());
    assert!(!net.sides[0].flushed);
    net.close_last();
    assert!(block.try_into_mut().is_ok(), "something still holds the buffer");
}

/// Starts a process that echoes, and gives it with its address and the options to dial it.
fn with_echo_server(case: &Case) -> Option<(Process, SocketAddr, Options)> {
    let mut options = Options::new(case.transport(), "echo");
    options.secret = Some(Secret::new("conformance"));
    options.reconnect_timeout = TIMEOUT;
    if let Some(address) = case.role() {
        let mut server = blocking::Server::bind(&address.parse().unwrap(), &options).unwrap();
        report(server.address());
        while let Some((client, message)) = server.receive_within(TIMEOUT).unwrap() {
            server.send(client, message).unwrap();
        }
        return None;
    }
    let mut server = case.spawn(case.any_port());
    let address = server.next_report().parse().unwrap();
    Some((server, address, options))
}

/// With both sides running at once, a first packet can arrive while the listener still accepts.
pub fn a_busy_server_answers_each_of_100_new_connections(case: &Case) {
    let Some((_server, address, options)) = with_echo_server(case) else { return };
    let dial = || {
        for seed in 0..25 {
            let mut client = blocking::Client::connect(&address.into(), &options).unwrap();
            client.send(message(client.pool(), seed, &[10])).unwrap();
            assert_pattern(&client.receive().unwrap(), seed, 10);
        }
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(dial);
        }
    });
}

pub fn a_link_finds_a_killed_server_again_on_its_old_port(case: &Case) {
    let Some((mut server, address, options)) = with_echo_server(case) else { return };
    let mut client = blocking::Client::connect(&address.into(), &options).unwrap();
    for seed in 0..3 {
        client.send(message(client.pool(), seed, &[10, MIB])).unwrap();
        assert_pattern(&client.receive().unwrap(), seed, 10 + MIB);
        server.kill();
        assert!(matches!(client.receive(), Err(Error::Lost { .. })));
        server = case.spawn(address);
    }
}

pub fn a_dead_port_refuses_and_a_taken_one_says_so(case: &Case) {
    // Run alone, so that no other test takes the port, or forks while the port is open.
    case.alone(&[], || {
        let mut net = Net::new();
        let listener = net.listen(case);
        let address = listener.address();
        assert_eq!(case.transport().listen(address).err().unwrap().kind(), ErrorKind::AddrInUse);
        drop(listener);

        // A back end may know of the refusal at once, or learn of it later.
        let refusal = case.transport().connect(address).err().or_else(|| {
            net.dial(case, address);
            net.run_until(|sides| sides[0].end.is_some());
            net.sides[0].end.take().or(net.sides[0].send_failure.take())
        });
        match refusal {
            Some(Disconnect::Io(error)) => assert_eq!(error.kind(), ErrorKind::ConnectionRefused),
            other => panic!("{other:?}"),
        }
    });
}
