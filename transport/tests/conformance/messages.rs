//! Messages of every shape arrive whole, in order, and where the receiver says.

use outrigger_transport::Message;

use crate::case::Case;
use crate::pair::{
    Behaviour, KIB, MIB, Net, addresses_and_lens, assert_pattern, buffers, bytes, message, pattern,
};

pub fn empty_one_byte_and_many_frame_messages_arrive_in_order(case: &Case) {
    let mut net = Net::pair(case);
    let lens = [0, 1, 5 * MIB + 3, 0, 1];
    for (from, to) in [(0, 1), (1, 0)] {
        net.sides[from].send(Message::default());
        for (seed, len) in lens.into_iter().enumerate() {
            net.sides[from].send_pattern(seed, &[len]);
        }
        net.run_until(|sides| sides[to].received.len() == 6);
        let (empty, rest) = net.sides[to].received.split_first().unwrap();
        assert_eq!((empty.head().len(), empty.body_len()), (0, 0));
        for (seed, len) in lens.into_iter().enumerate() {
            assert_pattern(&rest[seed], seed, len);
        }
    }
}

pub fn heads_and_bodies_of_every_size_near_a_limit_arrive(case: &Case) {
    let around = |limit: usize| limit - 1..=limit + 1;
    let heads = (1970..2012).chain([Message::MAX_HEAD]).map(|len| (len, 3));
    let limits = [512, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, 320 * KIB, MIB];
    let bodies = (1970..1990).chain(limits.into_iter().flat_map(around)).map(|len| (3, len));
    let mut net = Net::pair(case);
    for (head_len, body_len) in heads.chain(bodies) {
        let (head, body) = (pattern(1, head_len), pattern(2, body_len));
        let buffer = net.sides[0].pool.copy(&body).unwrap();
        net.sides[0].send(Message::new(head.clone(), vec![buffer]));
        net.run_until(|sides| !sides[1].received.is_empty());
        let received = net.sides[1].received.remove(0);
        let same = received.head() == head && bytes(received.body()) == body;
        assert!(same, "a head of {head_len} bytes and a body of {body_len}");
    }
}

pub fn one_message_carries_12730_small_buffers(case: &Case) {
    transfer(&mut Net::pair(case), &[256; 12_730], &[256; 12_730]);
}

pub fn the_receiver_cuts_a_body_as_it_likes(case: &Case) {
    const LEN: usize = 1200 * KIB;
    let with_remainder = |mut buffer_lens: Vec<usize>| {
        buffer_lens.push(LEN - buffer_lens.iter().sum::<usize>());
        buffer_lens
    };
    let splits = [
        vec![LEN],
        vec![300; 4096],
        with_remainder(vec![0, 1, 300_001, 0, 0, 7, 9, 20_000, 5000, 16 * KIB, 70_000, 3]),
        with_remainder([40_001, 13].repeat(30)),
    ];
    let mut net = Net::pair(case);
    for sent in &splits {
        for landed in &splits {
            transfer(&mut net, sent, landed);
        }
    }
}

/// Checks that the body arrives in the very buffers that were given.
pub fn transfer(net: &mut Net, sent: &[usize], landed: &[usize]) {
    let (seed, len) = (sent.len() * 7 + landed.len(), sent.iter().sum());
    net.sides[1].behaviour = Behaviour::Waiting;
    net.sides[0].send_pattern(seed, sent);
    net.run_until(|sides| sides[1].announced.is_some());
    assert_eq!(net.sides[1].announced, Some(len as u64));

    let buffers = buffers(&net.sides[1].pool, landed);
    let given = addresses_and_lens(&buffers);
    net.sides[1].land(buffers);
    net.run_until(|sides| sides[0].flushed && !sides[1].received.is_empty());
    let received = net.sides[1].received.remove(0);
    assert_pattern(&received, seed, len);
    let returned = received.body().iter().map(|buffer| (buffer.as_ptr().addr(), buffer.len()));
    assert!(returned.eq(given), "the body came in other buffers");
}

pub fn messages_may_be_queued_while_connecting(case: &Case) {
    let mut net = Net::new();
    let mut listener = net.listen(case);
    net.dial(case, listener.address());
    net.sides[0].send_pattern(1, &[100 * KIB]);
    net.accept(&mut *listener);
    let greeting = message(&net.sides[1].pool, 2, &[100 * KIB]);
    net.sides[1].send(greeting);
    net.run_until(|sides| sides.iter().all(|side| side.received.len() == 1));
    assert_pattern(&net.sides[1].received[0], 1, 100 * KIB);
    assert_pattern(&net.sides[0].received[0], 2, 100 * KIB);
}
