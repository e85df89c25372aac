//! Reads a fuzzer's bytes as choices. A zero, and the end of the input, give the ordinary choice.

use outrigger_transport::BufMut;

/// The fuzzer's bytes that have not been used up yet.
pub struct FuzzInput<'a>(&'a [u8]);

impl<'a> FuzzInput<'a> {
    pub fn new(data: &'a [u8]) -> Self {
        Self(data)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        (0..self.byte() % 64).map(|_| self.byte()).collect()
    }

    /// The usual value, one near it, a small one, or one at the edge of a type.
    pub fn number(&mut self, usual: u64) -> u64 {
        match self.byte() {
            0..200 => usual,
            choice @ 200..220 => usual.wrapping_add_signed(i64::from(choice % 5) - 2),
            choice @ 220..240 => u64::from(choice % 8),
            choice => (u64::MAX >> [0, 1, 31, 32][usize::from(choice % 4)]) - u64::from(choice % 3),
        }
    }

    /// The usual value, or one at the edge of what an option may be.
    pub fn float(&mut self, usual: f32) -> f32 {
        const EDGES: [f32; 7] = [0.0, -1.0, 1.0, 1e-45, f32::MAX, f32::INFINITY, f32::NAN];
        match self.byte() {
            0..200 => usual,
            choice => EDGES[usize::from(choice) % EDGES.len()],
        }
    }

    /// Fills a body. Most of it stays zero, so that a long one does not use up the input.
    pub fn fill(&mut self, buffers: &mut [BufMut]) {
        for buffer in buffers {
            buffer.fill(0);
            for byte in buffer.iter_mut().step_by(8).take(4) {
                *byte = self.byte();
            }
        }
    }
}
