//! Damages received bytes on request, so that a drill can show that the checksums catch it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// Inverts one bit of what a back end receives, before the checksums are checked. Give a clone to
/// [`TransportSettings::bit_flipper`](crate::TransportSettings::bit_flipper).
#[derive(Clone, Debug, Default)]
pub struct BitFlipper(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    /// Whether `pending` holds a flip. Checking it needs no lock.
    is_armed: AtomicBool,
    pending: Mutex<Option<Flip>>,
}

#[derive(Debug)]
struct Flip {
    /// How many more bytes pass unchanged.
    after: u64,
    bit: u8,
}

impl BitFlipper {
    /// Lets `after` bytes arrive, on any connections, and inverts `bit` (modulo 8) of the next
    /// byte. This replaces a flip that is still pending.
    pub fn flip(&self, after: u64, bit: u8) {
        let mut pending = lock(&self.0.pending);
        *pending = Some(Flip { after, bit });
        self.0.is_armed.store(true, Ordering::Relaxed);
    }

    /// Whether the last flip still waits for its byte.
    pub fn is_pending(&self) -> bool {
        self.0.is_armed.load(Ordering::Relaxed)
    }

    /// Counts `arrived` against the pending flip, and applies the flip if it is due.
    pub(crate) fn apply(&self, arrived: &mut [u8]) {
        if !self.is_pending() {
            return;
        }
        let mut pending = lock(&self.0.pending);
        let Some(flip) = &mut *pending else { return };
        match flip.after.checked_sub(arrived.len() as u64) {
            Some(after) => flip.after = after,
            None => {
                arrived[flip.after as usize] ^= 1 << (flip.bit % 8);
                *pending = None;
                self.0.is_armed.store(false, Ordering::Relaxed);
            }
        }
    }
}

#[cfg(test)]
#[test]
fn a_flip_counts_bytes_across_calls_and_fires_once() {
    let (flipper, mut chunks) = (BitFlipper::default(), [[0u8; 3]; 3]);
    flipper.flip(4, 10);
    chunks.iter_mut().for_each(|chunk| flipper.apply(chunk));
    assert_eq!(chunks, [[0, 0, 0], [0, 4, 0], [0, 0, 0]]);
    assert!(!flipper.is_pending());
}
