//! Computes a file's BLAKE3 hash on several threads.
//!
//! BLAKE3 is a tree, so pieces of the file can be hashed apart. The result is the usual hash.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::{panic, thread};

use blake3::hazmat::{
    ChainingValue, HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root,
};
use blake3::{Hash, Hasher};

/// The length of a piece. It is a power of two, so that each piece is a subtree.
const PIECE_BYTES: u64 = 8 << 20;
const BUFFER_BYTES: usize = 128 << 10;
const MAX_THREADS: usize = 8;

/// Returns the file's length and its hash.
pub(super) fn hash_file(file: &File) -> io::Result<(u64, Hash)> {
    hash_in_pieces(file, PIECE_BYTES)
}

fn hash_in_pieces(file: &File, piece_bytes: u64) -> io::Result<(u64, Hash)> {
    let len = file.metadata()?.len();
    if len > piece_bytes {
        match hash_pieces(file, len, piece_bytes) {
            Ok(pieces) => {
                let [left, right] = children(&pieces);
                return Ok((len, merge_subtrees_root(&left, &right, Mode::Hash)));
            }
            // The file has been cut short meanwhile. Its metadata shows that to the caller.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(cause) => return Err(cause),
        }
    }
    let mut hasher = Hasher::new();
    hasher.update_reader(file)?;
    Ok((hasher.count(), hasher.finalize()))
}

/// Hashes each piece of the file's first `len` bytes. A thread takes a run of consecutive pieces.
fn hash_pieces(file: &File, len: u64, piece_bytes: u64) -> io::Result<Vec<ChainingValue>> {
    let starts: Vec<u64> = (0..len).step_by(piece_bytes as usize).collect();
    let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_THREADS);
    let hash_run = |starts: &[u64]| -> io::Result<Vec<ChainingValue>> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let hash_piece = |&start: &u64| {
            let (end, mut hasher) = (len.min(start + piece_bytes), Hasher::new());
            hasher.set_input_offset(start);
            for offset in (start..end).step_by(BUFFER_BYTES) {
                let bytes = &mut buffer[..BUFFER_BYTES.min((end - offset) as usize)];
                file.read_exact_at(bytes, offset)?;
                hasher.update(bytes);
            }
            Ok(hasher.finalize_non_root())
        };
        starts.iter().map(hash_piece).collect()
    };
    thread::scope(|scope| {
        let spawn = |run| {
            thread::Builder::new().name("hash".into()).spawn_scoped(scope, move || hash_run(run))
        };
        let runs = starts.chunks(starts.len().div_ceil(threads)).map(spawn);
        let mut pieces = Vec::new();
        for run in runs.collect::<io::Result<Vec<_>>>()? {
            pieces.extend(run.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?);
        }
        Ok(pieces)
    })
}

/// The hashes of the two halves of a tree of two or more pieces. The left half has the largest power
/// of two that leaves a piece to the right half.
fn children(pieces: &[ChainingValue]) -> [ChainingValue; 2] {
    let (left, right) = pieces.split_at(pieces.len().next_power_of_two() / 2);
    [left, right].map(|half| match half {
        [piece] => *piece,
        _ => {
            let [left, right] = children(half);
            merge_subtrees_non_root(&left, &right, Mode::Hash)
        }
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_hash_is_the_same_however_the_file_is_cut() {
        for len in [0, 1, 2048, 2049, 4096, 4097, 10_240, 16_384, 300_001] {
            let bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(&bytes).unwrap();
            for piece_bytes in [2048, 256 << 10] {
                let found = hash_in_pieces(&file.reopen().unwrap(), piece_bytes).unwrap();
                assert_eq!(found, (len, blake3::hash(&bytes)), "{len} bytes");
            }
        }
    }
}
