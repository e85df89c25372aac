//! The decoder's fuzz target. `ci/fuzz` runs it under libFuzzer, and a test on seeded input.

use std::io::Read;

use super::Decoder;
use super::header::HEADER_LEN;
use crate::{Pool, Received};

/// A body above this is left waiting, as a real receiver would refuse it.
const MAX_BODY: u64 = 1 << 20;

/// Decodes any bytes. The first two choose the sizes of reads and of buffers, and the third whether
/// checksums are repaired first, since no fuzzer gets past them by chance.
pub fn frames(data: &[u8]) {
    let Some((&[max_transfer_len, buffer_len, should_repair], wire)) = data.split_first_chunk()
    else {
        return;
    };
    let mut wire = wire.to_vec();
    if should_repair > 0 {
        repair_headers(&mut wire);
    }
    // However the stream is cut, it must give the same messages.
    let cut = decode(&wire, usize::from(max_transfer_len) + 1, usize::from(buffer_len) + 1);
    assert_eq!(cut, decode(&wire, usize::MAX, usize::MAX));
    assert!(cut.iter().map(|part| part.len() + HEADER_LEN / 2).sum::<usize>() <= wire.len());
}

/// Gives each frame the right magic number, version, sequence number and checksums.
fn repair_headers(mut wire: &mut [u8]) {
    let mut sequence = 0u16;
    while let Some((header, rest)) = wire.split_first_chunk_mut::<HEADER_LEN>() {
        let len = u32::from_le_bytes([header[8], header[9], header[10], header[11]]) as usize;
        let (payload, rest) = rest.split_at_mut(len.min(rest.len()));
        header[..5].copy_from_slice(b"OTRG\x01");
        header[6..8].copy_from_slice(&sequence.to_le_bytes());
        header[20..24].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        let crc = crc32fast::hash(&header[..24]);
        header[24..].copy_from_slice(&crc.to_le_bytes());
        wire = rest;
        sequence = sequence.wrapping_add(1);
    }
}

/// Returns each head and each body, up to the first damaged frame. Reads take at most
/// `max_transfer_len` bytes, and bodies go into buffers of about `buffer_len` bytes.
fn decode(mut wire: &[u8], max_transfer_len: usize, buffer_len: usize) -> Vec<Vec<u8>> {
    let (pool, mut decoder, mut parts) = (Pool::new(), Decoder::new(), Vec::new());
    loop {
        match decoder.poll() {
            Ok(Some(Received::Head { head, body_len: len @ ..=MAX_BODY })) => {
                parts.push(head);
                let mut whole = pool.take(len as usize).expect("a small buffer");
                let buffer_len = buffer_len.max(whole.len() / 2000);
                let next =
                    || (!whole.is_empty()).then(|| whole.split_to(buffer_len.min(whole.len())));
                decoder.land(std::iter::from_fn(next).collect());
            }
            Ok(Some(Received::Body(buffers))) => {
                parts.push(buffers.iter().flat_map(|buffer| buffer.to_vec()).collect())
            }
            Ok(None) if !wire.is_empty() => {
                let mut window = &wire[..max_transfer_len.min(wire.len())];
                let outcome =
                    decoder.fill(|slices| window.read_vectored(slices)).expect("memory reads");
                assert!(outcome.bytes > 0);
                wire = &wire[outcome.bytes..];
            }
            _ => return parts,
        }
    }
}
