//! Full queues, slow readers and absent callers hold a connection up, and never wedge it.

use std::time::Duration;

use outrigger_transport::{Message, QUEUE_BYTES};

use crate::case::Case;
use crate::pair::{Behaviour, KIB, MIB, Net, Side, TIMEOUT, assert_pattern, buffers, message};

/// The body length of the message with this seed. Small and large lengths alternate.
fn len_of(seed: usize) -> usize {
    [0, 100, 9000, 40 * KIB, 3, 700 * KIB][seed % 6]
}

/// Sends, without flushing, until the queue refuses. Gives the number that it took.
fn fill(side: &mut Side) -> usize {
    let (mut count, mut bytes) = (0, 0);
    while side.channel.send(message(&side.pool, count, &[len_of(count)])).is_ok() {
        assert!(bytes < QUEUE_BYTES, "the queue took a message while it was full");
        bytes += len_of(count) as u64;
        count += 1;
    }
    assert!(!side.channel.has_room() && bytes > QUEUE_BYTES / 2);
    count
}

/// Fills the queue, and puts more behind it. Gives the number of messages.
fn overfill(side: &mut Side) -> usize {
    let queued = fill(side);
    (queued..2 * queued).for_each(|seed| side.send_pattern(seed, &[len_of(seed)]));
    2 * queued
}

fn assert_all_arrived(side: &Side, count: usize) {
    assert_eq!(side.received.len(), count);
    for (seed, message) in side.received.iter().enumerate() {
        assert_pattern(message, seed, len_of(seed));
    }
}

pub fn both_sides_send_at_once_with_full_queues(case: &Case) {
    let mut net = Net::pair(case);
    let counts = [overfill(&mut net.sides[1]), overfill(&mut net.sides[0])];
    net.run_until(|sides| {
        (0..2).all(|to| sides[to].flushed && sides[to].received.len() >= counts[to])
    });
    assert_all_arrived(&net.sides[0], counts[0]);
    assert_all_arrived(&net.sides[1], counts[1]);
}

pub fn a_slow_reader_fills_the_queue_and_loses_nothing(case: &Case) {
    let mut net = Net::pair(case);
    net.sides[1].behaviour = Behaviour::Waiting;
    // However much the path holds, back-pressure must reach the sender.
    let mut count = 0;
    while net.sides[0].backlog.is_empty() {
        net.sides[0].send_pattern(count, &[len_of(count)]);
        net.run_until(|sides| sides[1].announced.is_some());
        net.wait(Duration::ZERO);
        count += 1;
        assert!(count < 1000, "the unanswered head never held up the sender");
    }
    assert!(net.sides[1].received.is_empty() && !net.sides[0].flushed);

    for seed in 0..count {
        net.run_until(|sides| sides[1].announced.is_some());
        assert_eq!(net.sides[1].received.len(), seed);
        let buffers = buffers(&net.sides[1].pool, &[len_of(seed)]);
        net.sides[1].land(buffers);
    }
    net.run_until(|sides| sides[0].flushed && sides[1].received.len() == count);
    assert_all_arrived(&net.sides[1], count);
}

pub fn an_unanswered_head_stops_one_direction_only(case: &Case) {
    let mut net = Net::pair(case);
    net.sides[1].behaviour = Behaviour::Waiting;
    let held_up = overfill(&mut net.sides[0]);
    net.run_until(|sides| sides[1].announced.is_some());

    for round in 0..150 {
        net.sides[0].heartbeat();
        net.sides[1].heartbeat();
        let before = net.sides[0].activity;
        net.run_until(|sides| sides[0].activity > before && sides[1].flushed);
        let len = if round % 10 == 0 { 50 * KIB } else { 50 };
        net.sides[1].send_pattern(round, &[len]);
        net.run_until(|sides| !sides[0].received.is_empty() && sides[1].flushed);
        assert_pattern(&net.sides[0].received.remove(0), round, len);
    }
    assert!(net.sides[1].received.is_empty());

    net.sides[1].resume();
    net.run_until(|sides| sides[1].received.len() == held_up);
    assert_all_arrived(&net.sides[1], held_up);
}

pub fn heartbeats_to_an_absent_reader_leave_room_for_a_message(case: &Case) {
    let mut net = Net::pair(case);
    net.sides[0].behaviour = Behaviour::Away;
    for _ in 0..600 {
        net.sides[1].heartbeat();
        net.run_until(|sides| sides[1].flushed);
    }
    net.sides[1].send_pattern(1, &[1000]);
    net.run_until(|sides| sides[1].flushed);
    net.close_last();

    net.sides[0].resume();
    net.run_until(|sides| sides[0].end.is_some());
    assert_pattern(&net.sides[0].received[0], 1, 1000);
}

pub fn flush_alone_makes_room(case: &Case) {
    let mut net = Net::pair(case);
    net.sides[1].behaviour = Behaviour::Flushing;
    net.sides[0].send_pattern(7, &[100]);
    let count = overfill(&mut net.sides[1]);
    net.run_until(|sides| sides[1].flushed && sides[0].received.len() == count);
    assert_all_arrived(&net.sides[0], count);

    net.sides[1].resume();
    net.run_until(|sides| !sides[1].received.is_empty());
    assert_pattern(&net.sides[1].received[0], 7, 100);
}

pub fn what_arrives_before_a_flush_still_raises_an_event(case: &Case) {
    let mut net = Net::pair(case);
    for seed in 0..20 {
        // The poller is not asked in between, so side 1 takes the message in during `flush`.
        let [sender, receiver] = &mut net.sides[..] else { unreachable!() };
        while receiver.receive_once() {}
        sender.channel.send(message(&sender.pool, seed, &[10])).unwrap();
        for _ in 0..100 {
            sender.channel.flush().unwrap();
            receiver.channel.flush().unwrap();
        }
        net.run_until(|sides| sides[1].received.len() > seed);
        assert_pattern(&net.sides[1].received[seed], seed, 10);
    }
}

/// A blocking caller leaves when `flush` gives true, or when it has a body.
pub fn neither_side_is_needed_once_it_has_done_its_part(case: &Case) {
    for len in [100, 20 * KIB, 80 * KIB, 2 * MIB] {
        let mut net = Net::pair(case);
        net.sides[0].send_pattern(1, &[len]);
        net.run_until(|sides| sides[0].flushed);
        net.sides[0].behaviour = Behaviour::Away;
        net.run_until(|sides| !sides[1].received.is_empty());
        assert_pattern(&net.sides[1].received[0], 1, len);

        net.sides[1].send_pattern(2, &[len]);
        net.run_until(|sides| {
            let receiver = &mut sides[0];
            while receiver.received.is_empty() && receiver.receive_once() {
                if receiver.announced.is_some() {
                    receiver.land(buffers(&receiver.pool, &[len]));
                }
            }
            !receiver.received.is_empty()
        });
        net.run_until(|sides| sides[1].flushed);
        assert_pattern(&net.sides[0].received[0], 2, len);
    }
}

pub fn a_long_transfer_shows_life_on_the_way(case: &Case) {
    let mut net = Net::pair(case);
    let block = net.sides[0].pool.take(2 * MIB).unwrap().freeze();
    net.sides[0].send(Message::new(Vec::new(), vec![block; 8]));
    let before = net.sides[1].activity;
    net.run_until(|sides| !sides[1].received.is_empty());
    let activity_count = net.sides[1].activity - before;
    assert!(activity_count >= 4, "{activity_count} signs of life in 16 MiB");
}

pub fn an_idle_connection_lets_its_thread_sleep(case: &Case) {
    let mut net = Net::pair(case);
    net.sides[0].send_pattern(1, &[MIB]);
    net.run_until(|sides| sides[0].flushed && !sides[1].received.is_empty());
    // A few events may still be on their way. Then there must be none.
    let settles = (0..20).any(|_| {
        net.run_until(|_| true);
        net.wait(Duration::from_millis(300)) == 0
    });
    assert!(settles, "the events never stop");

    net.sides[1].heartbeat();
    net.run_until(|_| true);
    assert!(net.wait(TIMEOUT) > 0);
}
