use std::io::{Read, Write};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::header::{FrameKind, HEADER_LEN, Header};
use super::*;
use crate::{Damage, Message, Pool, Received};

type HeadAndBody = (Vec<u8>, Vec<u8>);

fn message(head: &[u8], body: &[&[u8]]) -> Message {
    let pool = Pool::new();
    Message::new(head.to_vec(), body.iter().map(|bytes| pool.copy(bytes).unwrap()).collect())
}

/// Writes at most `max_transfer_len` bytes at a time.
fn drain(encoder: &mut Encoder, max_transfer_len: usize) -> Vec<u8> {
    let (mut wire, mut window) = (Vec::new(), vec![0; max_transfer_len]);
    while !encoder.is_empty() {
        let write = |slices: &[std::io::IoSlice<'_>]| {
            assert!(slices.len() <= MAX_SLICES && slices.iter().all(|slice| !slice.is_empty()));
            let written = window.as_mut_slice().write_vectored(slices)?;
            wire.extend(&window[..written]);
            Ok(written)
        };
        encoder.drain(write).unwrap();
    }
    wire
}

fn encode(messages: impl IntoIterator<Item = Message>, max_transfer_len: usize) -> Vec<u8> {
    let mut encoder = Encoder::default();
    for message in messages {
        encoder.send(message).unwrap();
    }
    drain(&mut encoder, max_transfer_len)
}

/// Reads at most `max_transfer_len` bytes at a time, into buffers of `buffer_len` bytes.
fn decode(
    mut wire: &[u8],
    max_transfer_len: usize,
    buffer_len: usize,
) -> (Vec<HeadAndBody>, Option<Damage>) {
    let (pool, mut decoder) = (Pool::new(), Decoder::new());
    let (mut messages, mut last_head) = (Vec::new(), Vec::new());
    loop {
        match decoder.poll() {
            Err(damage) => return (messages, Some(damage)),
            Ok(Some(Received::Head { head, body_len })) => {
                last_head = head;
                let mut whole = pool.take(body_len as usize).unwrap();
                let mut buffers = vec![whole.split_to(0)];
                while !whole.is_empty() {
                    buffers.push(whole.split_to(buffer_len.min(whole.len())));
                }
                decoder.land(buffers);
            }
            Ok(Some(Received::Body(buffers))) => {
                let body = buffers.iter().flat_map(|buffer| buffer.iter().copied()).collect();
                messages.push((last_head.clone(), body));
            }
            Ok(_) if wire.is_empty() => return (messages, None),
            Ok(_) => {
                let mut window = &wire[..max_transfer_len.min(wire.len())];
                let outcome = decoder.fill(|slices| window.read_vectored(slices)).unwrap();
                assert!(outcome.bytes > 0);
                wire = &wire[outcome.bytes..];
            }
        }
    }
}

#[test]
fn a_frame_has_the_documented_bytes() {
    let wire = encode([message(b"123456789", &[&[7; 513]])], 1000);
    let mut expected = b"OTRG\x01\x01\0\0\x09\0\0\0\x01\x02\0\0\0\0\0\0".to_vec();
    expected.extend(0xCBF4_3926_u32.to_le_bytes()); // CRC-32's published check value
    expected.extend(crc32fast::hash(&expected).to_le_bytes());
    expected.extend(b"123456789OTRG\x01\x02\x01\0\x01\x02\0\0\0\0\0\0\0\0\0\0");
    assert_eq!(wire[..expected.len()], expected);
    assert_eq!(wire[expected.len() + 8..], [7; 513]);
}

#[test]
fn a_small_message_is_one_frame_in_which_every_flipped_bit_is_caught() {
    let mut wire = encode([message(b"1234567", &[b"8", b"9"])], 1000);
    let mut expected = b"OTRG\x01\x04\0\0\x09\0\0\0\x02\0\0\0\0\0\0\0".to_vec();
    expected.extend(0xCBF4_3926_u32.to_le_bytes());
    expected.extend(crc32fast::hash(&expected).to_le_bytes());
    expected.extend(b"123456789");
    assert_eq!(wire, expected);
    assert_eq!(decode(&wire, 5, 1), (vec![(b"1234567".to_vec(), b"89".to_vec())], None));
    for bit in 0..wire.len() * 8 {
        wire[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(decode(&wire, 1000, 1), (none, Some(_)) if none.is_empty()), "bit {bit}");
        wire[bit / 8] ^= 1 << (bit % 8);
    }

    let (kind, payload_crc) = (FrameKind::Whole, 0xCBF4_3926);
    let too_long = Header { kind, sequence: 0, payload_len: 9, remaining: 10, payload_crc };
    let wire = [&too_long.encode()[..], b"123456789"].concat();
    assert_eq!(decode(&wire, 1000, 1), (vec![], Some(Damage::Misfit)));
}

#[test]
fn every_single_flipped_bit_is_caught() {
    let mut encoder = Encoder::default();
    encoder.heartbeat();
    encoder.send(message(b"the head", &[&[0x5a; 700], b"tail"])).unwrap();
    let mut wire = drain(&mut encoder, 4096);
    assert_eq!(wire.len(), 3 * HEADER_LEN + 8 + 704);
    assert_eq!(decode(&wire, 4096, 4096).0.len(), 1);
    for bit in 0..wire.len() * 8 {
        wire[bit / 8] ^= 1 << (bit % 8);
        // One long read stages the payload. Short reads put it straight into its buffers.
        for max_transfer_len in [4096, 50] {
            let (messages, damage) = decode(&wire, max_transfer_len, 300);
            assert!(messages.is_empty() && damage.is_some(), "bit {bit} passed");
        }
        wire[bit / 8] ^= 1 << (bit % 8);
    }
}

#[test]
fn a_stream_cut_anywhere_delivers_nothing_partial() {
    let wire = encode([message(b"head", &[&[1; 100]])], 1000);
    for len in 0..wire.len() {
        assert_eq!(decode(&wire[..len], 1, 7), (vec![], None));
    }
    assert_eq!(decode(&wire, 1, 7).0, [(b"head".to_vec(), vec![1; 100])]);
}

#[test]
fn a_lost_or_repeated_frame_is_caught() {
    let wire = encode([message(b"a", &[]), message(b"b", &[])], 1000);
    let (first, second) = wire.split_at(HEADER_LEN + 1);
    assert_eq!(decode(second, 100, 1), (vec![], Some(Damage::Sequence)));
    assert_eq!(decode(&[first, first].concat(), 100, 1).1, Some(Damage::Sequence));
}

#[test]
fn intact_headers_with_impossible_lengths_are_refused() {
    let header = |kind, sequence, payload_len, remaining| {
        Header { kind, sequence, payload_len, remaining, payload_crc: 0 }.encode().to_vec()
    };
    let four_bytes_follow = header(FrameKind::Head, 0, 0, 4);
    for wire in [
        header(FrameKind::Head, 0, Message::MAX_HEAD + 1, 0),
        header(FrameKind::Body, 0, 1, 0),
        [four_bytes_follow.clone(), header(FrameKind::Body, 1, 5, 0)].concat(),
        [four_bytes_follow.clone(), header(FrameKind::Body, 1, 2, u64::MAX)].concat(),
        [four_bytes_follow, header(FrameKind::Head, 1, 0, 0)].concat(),
    ] {
        assert_eq!(decode(&wire, 100, 1), (vec![], Some(Damage::Misfit)));
    }
}

#[test]
fn a_claim_of_the_largest_length_is_only_reported() {
    let header = Header {
        kind: FrameKind::Head,
        sequence: 0,
        payload_len: 0,
        remaining: u64::MAX,
        payload_crc: 0,
    };
    let mut decoder = Decoder::new();
    decoder.fill(|slices| header.encode().as_slice().read_vectored(slices)).unwrap();
    assert!(matches!(decoder.poll(), Ok(Some(Received::Head { body_len: u64::MAX, .. }))));
    assert!(decoder.is_awaiting_buffers() && decoder.take_unfilled().is_empty());
}

#[test]
fn bodies_one_byte_under_at_and_over_a_frame_arrive_whole() {
    for len in [512 << 10, 1 << 20].into_iter().flat_map(|frame| frame - 1..=frame + 1) {
        let body: Vec<_> = (0..251).cycle().take(len).collect();
        let decoded = decode(&encode([message(b"", &[&body])], 1 << 21), 1 << 21, 1 << 21);
        assert!(decoded == (vec![(Vec::new(), body)], None), "{len} bytes");
    }
}

#[test]
fn a_queue_of_empty_messages_is_bounded_too() {
    let mut encoder = Encoder::default();
    let taken = (0..200_000).take_while(|_| encoder.send(Message::default()).is_ok()).count();
    // 4 MiB of headers.
    assert_eq!(taken, 149_797);
    // More frames than the sequence number can count.
    assert_eq!(decode(&drain(&mut encoder, 1 << 20), 1 << 20, 1).0.len(), taken);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_bytes_make_the_decoder_panic(
        cuts in any::<[u8; 2]>(),
        frames in prop::collection::vec((0..4u8, prop::collection::vec(any::<u8>(), 0..4), 0..4u8), 0..8),
        noise in prop::collection::vec(any::<u8>(), 0..100),
    ) {
        let mut data = vec![cuts[0], cuts[1], 1];
        for (kind, payload, remaining) in frames {
            let mut header = [0; HEADER_LEN];
            (header[5], header[8], header[12]) = (kind, payload.len() as u8, remaining);
            data.extend(header.into_iter().chain(payload));
        }
        fuzzing::frames(&[data, noise.clone()].concat());
        fuzzing::frames(&noise);
    }

    #[test]
    fn messages_survive_any_cutting(
        shapes in prop::collection::vec(
            (
                prop_oneof![0..40usize, Just(Message::MAX_HEAD)],
                prop::collection::vec(
                    // Two of the longest make more than one frame.
                    prop_oneof![0..3usize, 500..530usize, 0..300_000usize, 530_000..650_000usize],
                    0..4,
                ),
            ),
            1..4,
        ),
        write_stride in prop_oneof![20..100usize, 1000..600_000usize],
        read_stride in prop_oneof![20..100usize, 1000..600_000usize],
        buffer_len in prop_oneof![16..64usize, 1000..400_000usize],
    ) {
        let mut counter = (0..251u8).cycle();
        let mut bytes = |len| counter.by_ref().take(len).collect::<Vec<_>>();
        let (mut messages, mut expected) = (Vec::new(), Vec::new());
        for (head, body) in shapes {
            let (head, body) = (bytes(head), body.into_iter().map(&mut bytes).collect::<Vec<_>>());
            messages.push(message(&head, &body.iter().map(Vec::as_slice).collect::<Vec<_>>()));
            expected.push((head, body.concat()));
        }
        let decoded = decode(&encode(messages, write_stride), read_stride, buffer_len);
        prop_assert!(decoded == (expected, None));
    }
}
