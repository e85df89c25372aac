//! The size and the bytes of each message of a soak, which both ends compute for themselves.
//!
//! Every word depends on the link, the message's number and length, and the word's offset. So a
//! check that shares no code with the CRC finds bytes that are damaged, stale, misplaced or from
//! another link.

use crate::hash::hash;

/// The step between two words of a payload: 2⁶⁴ divided by the golden ratio.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// The size of message `number`, from 0 to `largest`. Each power of two is about equally likely.
pub fn size(number: u64, largest: u64) -> usize {
    let size_classes = u64::from(u64::BITS - largest.leading_zeros()) + 1;
    let range_start = (1u64 << (hash([number, 0]) % size_classes).min(63)) >> 1;
    (range_start + hash([number, 1]) % range_start.max(1)).min(largest) as usize
}

/// Writes the payload of message `number` on `link` into `body`.
pub fn fill(body: &mut [u8], link: u64, number: u64) {
    let mut next = words(link, number, body.len());
    let (whole, rest) = body.as_chunks_mut();
    for word in whole {
        *word = next().to_le_bytes();
    }
    rest.copy_from_slice(&next().to_le_bytes()[..rest.len()]);
}

/// Whether `body` holds exactly what [`fill`] writes for the same `link` and `number`.
pub fn is_right(body: &[u8], link: u64, number: u64) -> bool {
    let mut next = words(link, number, body.len());
    let (whole, rest) = body.as_chunks();
    // The fold has no early exit, so that the compiler can vectorize it.
    let differences = whole.iter().fold(0, |all, word| all | (u64::from_le_bytes(*word) ^ next()));
    differences == 0 && next().to_le_bytes().starts_with(rest)
}

/// A generator of one message's payload, eight bytes at a time.
fn words(link: u64, number: u64, len: usize) -> impl FnMut() -> u64 {
    let mut counter = hash([link, number, len as u64]);
    move || {
        counter = counter.wrapping_add(STRIDE);
        counter ^ (counter >> 29)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_and_any_other_message_is_wrong() {
        let mut body = [0; 43];
        fill(&mut body, 7, 9);
        assert!(is_right(&body, 7, 9));
        assert!(!is_right(&body, 8, 9) && !is_right(&body, 7, 10) && !is_right(&body[..40], 7, 9));
        for bit in 0..8 * body.len() {
            let mut damaged = body;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_right(&damaged, 7, 9), "bit {bit}");
        }
        body[..16].rotate_left(8);
        assert!(!is_right(&body, 7, 9));
    }

    #[test]
    fn sizes_cover_every_doubling_from_nothing_to_the_largest() {
        let sizes: Vec<_> = (0..1000).map(|number| size(number, 4 << 20)).collect();
        assert_eq!((sizes.iter().min(), sizes.iter().max()), (Some(&0), Some(&(4 << 20))));
        assert!((0..22).all(|power| sizes.iter().any(|size| size.checked_ilog2() == Some(power))));
        assert_eq!(size(5, 0), 0);
    }
}
