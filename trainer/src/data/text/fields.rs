//! The fields of one row, in one buffer.

use wide::i8x16;

/// A line is searched for delimiters this many bytes at a time, with one bit of a mask for each
/// byte.
const BLOCK_BYTES: usize = 64;

/// The fields of one row, in one buffer. One separator byte follows each field, so that a line
/// without quotes needs no copying.
#[derive(Clone, Default)]
pub(in crate::data) struct Fields {
    bytes: Vec<u8>,
    /// Where each field starts, and then the length of `bytes`. Empty if there is no field.
    starts: Vec<u32>,
}

impl Fields {
    #[inline]
    pub fn len(&self) -> usize {
        self.starts.len().saturating_sub(1)
    }

    /// A field past the last one is empty.
    #[inline(always)]
    pub fn get(&self, index: usize) -> &[u8] {
        match self.starts.get(index..index + 2) {
            Some(&[start, next]) => &self.bytes[start as usize..next as usize - 1],
            _ => &[],
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    /// The fields, each with the byte that follows it.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn are_all_empty(&self) -> bool {
        self.bytes.len() == self.len()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.starts.clear();
    }

    pub fn push(&mut self, field: &[u8]) {
        if self.starts.is_empty() {
            self.starts.push(0);
        }
        self.bytes.extend_from_slice(field);
        self.bytes.push(b',');
        self.starts.push(self.bytes.len() as u32);
    }

    /// Empties the fields, and gives the buffer for a line that [`split`](Self::split) then cuts.
    pub(super) fn line_buffer(&mut self) -> &mut Vec<u8> {
        self.clear();
        &mut self.bytes
    }

    /// Cuts the line, which ends in a newline, at every delimiter. Returns whether the fields are
    /// plain: ASCII with no space, quote or control character.
    pub(super) fn split(&mut self, delimiter: u8) -> bool {
        let length = self.bytes.len() - 1;
        // The padding is neither a delimiter nor special, and covers the newline.
        self.bytes.truncate(length);
        self.bytes.resize(length.next_multiple_of(BLOCK_BYTES), b'x');
        self.starts.push(0);
        let (delimiters, lowest_plain_byte) =
            (i8x16::splat(delimiter as i8), i8x16::splat(b'#' as i8));
        let mut special_mask = 0;
        for (block, bytes) in (0..).zip(self.bytes.as_chunks::<BLOCK_BYTES>().0) {
            let (mut delimiter_mask, mut below_plain_mask) = (0u64, 0u64);
            for (part, &lanes) in bytes.as_chunks::<16>().0.iter().enumerate() {
                // As signed numbers, the bytes that are not ASCII are below every other.
                let lanes: i8x16 = bytemuck::cast(lanes);
                delimiter_mask |= u64::from(lanes.simd_eq(delimiters).to_bitmask()) << (16 * part);
                below_plain_mask |=
                    u64::from(lanes.simd_lt(lowest_plain_byte).to_bitmask()) << (16 * part);
            }
            special_mask |= below_plain_mask & !delimiter_mask;
            self.starts.extend((0..delimiter_mask.count_ones()).map(|_| {
                let offset = delimiter_mask.trailing_zeros();
                delimiter_mask &= delimiter_mask - 1;
                block * BLOCK_BYTES as u32 + offset + 1
            }));
        }
        self.bytes.truncate(length);
        self.bytes.push(b'\n');
        self.starts.push(length as u32 + 1);
        special_mask == 0
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_cut_at_every_delimiter_whatever_its_length() {
        for length in 0..200 {
            let line: String =
                (0..length).map(|index| if index % 7 < 2 { ';' } else { 'a' }).collect();
            for (end, is_plain) in [("", true), (" ", false), ("\"", false), ("é", false)] {
                let (line, mut fields) = (format!("{line}{end}"), Fields::default());
                fields.line_buffer().extend(format!("{line}\n").bytes());
                assert_eq!(fields.split(b';'), is_plain);
                assert!(fields.iter().eq(line.split(';').map(str::as_bytes)), "{line}");
            }
        }
    }
}
