//! Two sessions over a simulated wire that can delay and damage packets, and panics if a packet
//! finds no receive posted.

use std::collections::VecDeque;
use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::packet::{self, LEAD_LEN, PREFIX_LEN};
use super::*;
use crate::{Damage, Message, Pool, Received};

/// A simulated queue pair, whose requests wait until the test carries them out.
#[derive(Default)]
struct FakeWire {
    receives: VecDeque<BufMut>,
    staging: BufMut,
    ring: BufMut,
    /// For each packet, what is written to the ring and what is sent.
    sends: VecDeque<(Option<Range<usize>>, Range<usize>)>,
    reads: VecDeque<(BufMut, RemoteAddress)>,
    completions: VecDeque<Completion>,
    /// The buffers that the peer may read. A remote key is an index into this list.
    exposed: Vec<Buf>,
    bounce_buffers_taken: usize,
}

impl Wire for FakeWire {
    fn staging(&mut self) -> &mut [u8] {
        &mut self.staging
    }

    fn ring(&mut self) -> &mut [u8] {
        &mut self.ring
    }

    fn can_send(&self) -> bool {
        self.sends.len() < MAX_SENDS / 2
    }

    fn send(&mut self, written: Option<Range<usize>>, packet: Range<usize>) {
        assert!(self.can_send());
        self.sends.push_back((written, packet));
    }

    fn receive(&mut self, slot: BufMut) {
        self.receives.push_back(slot);
    }

    fn read(&mut self, target: BufMut, from: RemoteAddress) {
        self.reads.push_back((target, from));
        assert!(self.reads.len() <= MAX_READS);
    }

    fn expose(&mut self, buffer: &Buf) -> Result<RemoteAddress, RdmaError> {
        self.exposed.push(buffer.clone());
        Ok(RemoteAddress { address: 0, key: self.exposed.len() as u32 - 1 })
    }

    fn bounce_buffer(&mut self, len: usize) -> Result<BufMut, RdmaError> {
        self.bounce_buffers_taken += 1;
        Ok(Pool::new().take(len)?)
    }
}

/// One side of a simulated connection, with the messages that it has received.
#[derive(Default)]
struct Endpoint {
    session: RdmaSession,
    wire: FakeWire,
    /// Bodies are received into buffers of these lengths, repeated as needed.
    buffer_lens: Vec<usize>,
    head: Vec<u8>,
    received: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Endpoint {
    fn new(buffer_lens: &[usize]) -> Self {
        let PacketMemory { slots, staging, ring } = PacketMemory::new().unwrap();
        let wire = FakeWire { receives: slots.into(), staging, ring, ..FakeWire::default() };
        Self { wire, buffer_lens: buffer_lens.to_vec(), ..Self::default() }
    }

    fn process_events(&mut self) -> Result<(), RdmaError> {
        while let Some(completion) = self.wire.completions.pop_front() {
            self.session.complete(completion, &mut self.wire)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), RdmaError> {
        self.process_events()?;
        self.session.flush(&mut self.wire)
    }

    /// Receives once, and returns whether there was anything.
    fn receive(&mut self) -> Result<bool, RdmaError> {
        self.process_events()?;
        match self.session.receive(&mut self.wire)? {
            Some(Received::Head { head, body_len }) => {
                self.head = head;
                let (pool, mut left, mut buffers) = (Pool::new(), body_len as usize, Vec::new());
                for &buffer_len in self.buffer_lens.iter().cycle() {
                    buffers.push(pool.take(buffer_len.min(left)).unwrap());
                    left -= buffer_len.min(left);
                    if left == 0 {
                        break;
                    }
                }
                self.session.land(buffers);
            }
            Some(Received::Body(buffers)) => {
                let body = buffers.iter().map(|buffer| &**buffer).collect::<Vec<_>>().concat();
                self.received.push((self.head.clone(), body));
            }
            Some(Received::Activity) => {}
            None => return Ok(false),
        }
        Ok(true)
    }

    fn send(&mut self, head: &[u8], body: &[Vec<u8>]) {
        let buffers = body.iter().map(|bytes| Pool::new().copy(bytes).unwrap()).collect();
        self.session.send(Message::new(head.to_vec(), buffers)).unwrap();
    }

    /// The device carries out this end's oldest SEND.
    fn carry_send(&mut self, peer: &mut Self) -> bool {
        let Some((written, sent)) = self.wire.sends.pop_front() else { return false };
        if let Some(written) = written {
            peer.wire.ring[written.clone()].copy_from_slice(&self.wire.staging[written]);
        }
        let (mut slot, len) =
            (peer.wire.receives.pop_front().expect("a receive is posted"), sent.len());
        slot[..len].copy_from_slice(&self.wire.staging[sent]);
        peer.wire.completions.push_back(Completion::Received { slot, len });
        true
    }

    /// The device carries out this end's oldest READ.
    fn carry_read(&mut self, peer: &Self) -> bool {
        let Some((mut target, from)) = self.wire.reads.pop_front() else { return false };
        let source = &peer.wire.exposed[from.key as usize][from.address as usize..][..target.len()];
        target.copy_from_slice(source);
        self.wire.completions.push_back(Completion::Read(target));
        true
    }
}

/// A connected dialler and listener, in that order.
fn pair(buffer_lens: &[usize]) -> [Endpoint; 2] {
    let mut ends = [(); 2].map(|()| Endpoint::new(buffer_lens));
    ends[0].session.greet(&mut ends[0].wire);
    settle(&mut ends).unwrap();
    ends
}

/// Runs both sides until nothing more happens.
fn settle([a, b]: &mut [Endpoint; 2]) -> Result<(), RdmaError> {
    let turn = |end: &mut Endpoint, peer: &mut Endpoint| {
        let received = end.receive()?;
        end.flush()?;
        Ok::<_, RdmaError>(received | end.carry_send(peer) | end.carry_read(peer))
    };
    while turn(a, b)? | turn(b, a)? {}
    Ok(())
}

fn counting(len: usize) -> Vec<u8> {
    (0..251).cycle().take(len).collect()
}

#[test]
fn a_packet_has_the_documented_bytes() {
    let [mut a, _] = pair(&[1]);
    a.send(b"hi", &[vec![0; 70_000]]);
    a.send(b"", &[vec![0; 3000]]);
    a.flush().unwrap();
    let (None, sent) = a.wire.sends[0].clone() else { panic!("a short packet needs no WRITE") };
    let sent = &a.wire.staging[sent];
    assert_eq!(sent.len(), 12 + 28 + 2 + 20 + 28);
    // Version 2, not in the ring, and the listener's one heartbeat consumed.
    assert_eq!(sent[4..12], [2, 0, 0, 0, 1, 0, 0, 0]);
    assert_eq!(sent[..4], crc32fast::hash(&sent[4..12]).to_le_bytes());
    assert_eq!(sent[12..24], *b"OTRG\x01\x01\x01\0\x02\0\0\0");
    assert_eq!(sent[40..46], *b"hiREAD");
    assert_eq!(sent[58..62], crc32fast::hash(&sent[46..58]).to_le_bytes());
    assert_eq!(sent[62..74], *b"OTRG\x01\x02\x02\0\x70\x11\x01\0");

    // The second packet follows the greeting and the first, each padded to 64 bytes: 3,056 bytes at 212.
    let (written, sent) = a.wire.sends[1].clone();
    assert_eq!(written, Some(212..3268));
    assert_eq!(a.wire.staging[sent][4..], [2, 0, 1, 0, 1, 0, 0, 0, 212, 0, 0, 0, 0xf0, 0x0b, 0, 0]);
}

#[test]
fn every_single_flipped_bit_of_a_packet_is_caught() {
    for (small_len, packet_len) in [(5, 12 + 32 + 33 + 48), (2000, 20 + 32 + 2028 + 48)] {
        // In the longer packet, most of the small buffer is left out.
        for bit in
            (0..packet_len * 8).filter(|bit| !(100..2070).contains(&(bit / 8)) || small_len == 5)
        {
            let mut ends = pair(&[MIN_OFFERED_LEN]);
            ends[0].send(b"head", &[counting(small_len), vec![0; MIN_OFFERED_LEN]]);
            ends[0].flush().unwrap();
            let (written, sent) = ends[0].wire.sends[0].clone();
            assert_eq!(sent.len() + written.map_or(0, |written| written.len()), packet_len);
            ends[0].wire.staging[sent.start + bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(settle(&mut ends), Err(RdmaError::Damaged(_))), "bit {bit} passed");
            assert!(ends[1].received.is_empty());
        }
    }
}

#[test]
fn damage_in_a_one_sided_transfer_is_caught_and_the_buffers_come_back() {
    const LEN: usize = 600_000;
    for (buffer_len, buffers) in [(LEN, 1), (100_000, 6), (1000, 600)] {
        for damaged in [0, 262_143, 262_144, LEN - 1] {
            let mut ends = pair(&[buffer_len]);
            ends[0].send(b"", &[counting(LEN)]);
            ends[0].flush().unwrap();
            let mut changed = counting(LEN);
            changed[damaged] ^= 0x10;
            let changed = Pool::new().copy(&changed).unwrap();
            for exposed in &mut ends[0].wire.exposed {
                *exposed = changed.slice(LEN - exposed.len()..LEN);
            }
            assert_eq!(settle(&mut ends), Err(Damage::PayloadCrc.into()));

            let [_, Endpoint { session, wire, received, .. }] = ends;
            assert!(received.is_empty() && wire.completions.is_empty());
            let unfilled = session.into_unfilled(wire.reads.into_iter().map(|(target, _)| target));
            assert_eq!(
                unfilled.iter().map(|buffer| buffer.len()).collect::<Vec<_>>(),
                vec![buffer_len; buffers]
            );
        }
    }
}

#[test]
fn a_large_buffer_is_read_into_place_and_never_copied() {
    let [mut a, mut b] = pair(&[1 << 20]);
    a.send(b"", &[counting(1 << 20)]);
    a.flush().unwrap();
    assert_eq!(a.wire.sends.iter().map(|(_, sent)| sent.len()).sum::<usize>(), 12 + 28 + 4 * 48);
    a.carry_send(&mut b);
    while b.receive().unwrap() {}
    assert_eq!((b.wire.reads.len(), b.wire.bounce_buffers_taken), (4, 0));

    a.flush().unwrap();
    assert!(!a.session.is_flushed(), "the buffer is not read yet");
    let mut ends = [a, b];
    settle(&mut ends).unwrap();
    assert!(ends[0].session.is_flushed() && ends[1].received == [(vec![], counting(1 << 20))]);
}

#[test]
fn small_buffers_between_large_ones_do_not_drain_the_pipe() {
    let body: Vec<_> = [1000, 100_000].repeat(8).into_iter().map(counting).collect();
    let [mut a, mut b] = pair(&[1000, 100_000]);
    a.send(b"", &body);
    a.flush().unwrap();
    assert_eq!(a.wire.sends.len(), 1);
    a.carry_send(&mut b);
    while b.receive().unwrap() {}
    assert_eq!(b.wire.reads.len(), 8, "all are posted before the first has completed");

    // A connection that ends now hands all 16 buffers back whole.
    let targets = b.wire.reads.into_iter().map(|(target, _)| target);
    let lens: Vec<_> = b.session.into_unfilled(targets).iter().map(|buffer| buffer.len()).collect();
    assert_eq!(lens, [1000, 100_000].repeat(8));
}

#[test]
fn a_small_message_is_one_frame() {
    let [mut a, b] = pair(&[3]);
    a.send(b"head", &[counting(60), counting(4)]);
    a.flush().unwrap();
    assert_eq!(a.wire.sends[0].1.len(), 12 + 28 + 4 + 64);
    let mut ends = [a, b];
    settle(&mut ends).unwrap();
    assert_eq!(ends[1].received, [(b"head".to_vec(), [counting(60), counting(4)].concat())]);
}

#[test]
fn a_buffer_below_64_kib_arrives_in_one_packet_with_no_round_trip() {
    let [mut a, mut b] = pair(&[1 << 20]);
    a.send(b"head", &[counting(MIN_OFFERED_LEN - 1)]);
    a.flush().unwrap();
    assert!(a.wire.sends.len() == 1 && a.session.is_flushed() && a.wire.exposed.is_empty());
    a.carry_send(&mut b);
    while b.receive().unwrap() {}
    assert!(b.received == [(b"head".to_vec(), counting(MIN_OFFERED_LEN - 1))]);
}

#[test]
fn offered_buffers_are_released_although_the_next_head_is_left_waiting() {
    let [mut a, mut b] = pair(&[1 << 20]);
    a.send(b"first", &[counting(100_000)]);
    a.send(b"second", &[counting(10)]);
    a.flush().unwrap();
    while a.carry_send(&mut b) {}
    while b.received.is_empty() {
        assert!(b.receive().unwrap() | b.carry_read(&a));
    }
    while b.carry_send(&mut a) {}
    a.flush().unwrap();
    assert!(a.session.is_flushed());
}

#[test]
fn messages_wait_until_a_greeting_is_answered() {
    let mut ends = [(); 2].map(|()| Endpoint::new(&[10]));
    for end in &mut ends {
        end.send(b"early", &[]);
        end.flush().unwrap();
        assert!(end.wire.sends.is_empty());
    }
    (0..100).for_each(|_| ends[0].session.greet(&mut ends[0].wire));
    assert_eq!(ends[0].wire.sends.len(), 16);
    settle(&mut ends).unwrap();
    assert!(ends.iter().all(|end| end.received == [(b"early".to_vec(), vec![])]));
}

#[test]
fn a_heartbeat_waits_for_a_late_receipt() {
    let [mut a, mut b] = pair(&[MIN_OFFERED_LEN]);
    for _ in 0..20 {
        a.send(b"", &[]);
        a.flush().unwrap();
    }
    while a.carry_send(&mut b) {}
    while b.receive().unwrap() {}
    assert_eq!(b.received.len(), 20);

    a.session.heartbeat();
    a.flush().unwrap();
    assert!(a.wire.sends.is_empty() && a.session.is_flushed());

    while b.carry_send(&mut a) {}
    a.flush().unwrap();
    assert!(a.carry_send(&mut b) && b.receive().unwrap());
    a.flush().unwrap();
    assert!(a.wire.sends.is_empty() && a.session.is_flushed());
}

/// Hands `end` a packet with a sound prefix and these contents. Its SEND is cut to `max_len` bytes.
fn forge(
    end: &mut Endpoint,
    contents: &[u8],
    consumed: u32,
    max_len: usize,
) -> Result<(), RdmaError> {
    let (mut forger, range) = (Endpoint::new(&[]), LEAD_LEN..LEAD_LEN + contents.len());
    forger.wire.staging[range.clone()].copy_from_slice(contents);
    packet::send(range, consumed, &mut forger.wire);
    let sent = &mut forger.wire.sends[0].1;
    sent.end = sent.start + sent.len().min(max_len);
    forger.carry_send(end);
    end.process_events()
}

#[test]
fn a_place_outside_the_ring_is_refused() {
    for (start, len) in [(RING_LEN as u32, 1), (u32::MAX, u32::MAX)] {
        let [_, mut end] = pair(&[1]);
        let rest = [[2, 0, 1, 0], [0; 4], start.to_le_bytes(), len.to_le_bytes()].concat();
        let mut slot = end.wire.receives.pop_front().unwrap();
        slot[..20].copy_from_slice(&[&crc32fast::hash(&rest).to_le_bytes()[..], &rest].concat());
        end.wire.completions.push_back(Completion::Received { slot, len: 20 });
        assert_eq!(end.process_events(), Err(Damage::Misfit.into()));
    }
}

#[test]
fn a_peer_that_ignores_the_credits_is_refused() {
    let forge = |end: &mut Endpoint, len, consumed| forge(end, &vec![0; len], consumed, usize::MAX);
    let [mut a, mut b] = pair(&[1]);
    let too_many = RdmaError::Protocol("a receipt for packets that were never sent");
    assert_eq!(forge(&mut a, 0, 2), Err(too_many));

    (0..WINDOW).for_each(|_| forge(&mut b, 28, 1).unwrap());
    assert_eq!(
        forge(&mut b, 28, 1),
        Err(RdmaError::Protocol("more packets than the window allows"))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// The wire asserts that no SEND finds the receives used up.
    #[test]
    fn messages_survive_any_cutting_and_any_order_of_events(
        shapes in prop::collection::vec(
            (
                0..2usize,
                prop_oneof![3 => 0..40usize, 1 => 0..=Message::MAX_HEAD],
                prop::collection::vec(prop_oneof![0..3usize, 0..9000usize, 30_000..100_000usize], 0..4),
            ),
            1..30,
        ),
        buffer_lens in prop::collection::vec(prop_oneof![50..300usize, 10_000..90_000usize], 1..4),
        steps in prop::collection::vec((0..2usize, 0..5, 1..40), 0..200),
    ) {
        let (mut ends, mut expected) = (pair(&buffer_lens), [Vec::new(), Vec::new()]);
        for (from, head, body) in shapes {
            let (head, body) = (counting(head), body.into_iter().map(counting).collect::<Vec<_>>());
            ends[from].send(&head, &body);
            expected[1 - from].push((head, body.concat()));
        }
        for (side, step, times) in steps {
            let [end, peer] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
            for _ in 0..times {
                match step {
                    0 => end.flush().unwrap(),
                    1 => _ = end.receive().unwrap(),
                    2 => _ = end.carry_send(peer),
                    3 => _ = end.carry_read(peer),
                    _ => end.session.heartbeat(),
                }
            }
        }
        settle(&mut ends).unwrap();
        for (end, expected) in ends.iter().zip(expected) {
            prop_assert!(end.received == expected && end.session.is_flushed());
            prop_assert_eq!(end.wire.receives.len(), MAX_RECEIVES);
        }
    }

    #[test]
    fn no_packet_causes_a_panic(
        frames in prop::collection::vec(any::<u8>(), 0..100),
        len in 0..PREFIX_LEN + 200,
    ) {
        let [_, mut end] = pair(&[10]);
        let is_receipt = len == PREFIX_LEN || (frames.is_empty() && len > PREFIX_LEN);
        prop_assert!(forge(&mut end, &frames, 0, len).and_then(|()| end.receive()).is_err() || is_receipt);
    }
}

/// The worst case for receives: a window of packets, and a receipt for each of a window of ours.
#[test]
fn an_absent_side_has_a_receive_for_all_that_the_peer_can_send() {
    let [mut absent, mut peer] = pair(&[MIN_OFFERED_LEN]);
    // Brings the count of consumed packets up to date on both sides.
    let mut ends = [absent, peer];
    ends[1].send(b"", &[counting(MIN_OFFERED_LEN)]);
    settle(&mut ends).unwrap();
    [absent, peer] = ends;
    for _ in 0..WINDOW {
        absent.send(b"", &[counting(MIN_OFFERED_LEN)]);
        absent.flush().unwrap();
        absent.carry_send(&mut peer);
    }
    while peer.receive().unwrap() | peer.carry_read(&absent) {}
    for _ in 0..100 {
        peer.send(b"", &[]);
        peer.flush().unwrap();
        while peer.carry_send(&mut absent) {}
    }
    assert_eq!((peer.received.len(), absent.wire.receives.len()), (WINDOW, 0));
}
