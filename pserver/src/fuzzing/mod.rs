//! Fuzz targets: any bytes as a checkpoint, or as what a peer sends. None may cause a panic.
//!
//! `ci/fuzz` runs them under libFuzzer, and the tests here on seeded input.

mod input;
mod pushes;
mod replies;
mod requests;

use crate::checkpoint::blocks::BlockWriter;
use crate::fixtures::{MemoryFiles, files_of, initial_store};
use crate::store::{Allocator, ChunkConfig, Values};
use input::FuzzInput;

/// Plays any trainers to a shard, or any shards to a trainer. Says whether a step got through.
pub fn protocol(data: &[u8]) -> bool {
    let mut input = FuzzInput::new(data);
    if input.flag() { requests::play(input) } else { replies::play(input) }
}

/// Reads any bytes as a checkpoint, and says whether they were one.
///
/// No fuzzer gets past a checksum by chance, so the first byte chooses what the rest are: 0 a whole
/// file, 1 the content of a file that gets right checksums, and any other value changes to a real
/// checkpoint's content, applied by exclusive or.
pub fn checkpoint(data: &[u8]) -> bool {
    const NAME: &str = "000000000000.checkpoint";
    let file = match data {
        [0, file @ ..] => file.to_vec(),
        [1, content @ ..] => in_blocks(&[b"OTRGCKPT\x02\0\0\0\0\0\0\0", content].concat()),
        [_, changes @ ..] => {
            let mut store = initial_store();
            for (_, set) in store.sets_mut() {
                for key in 0..3 {
                    set.add(key).and_then(|row| set.change(row)).unwrap()[2..].fill(0.0);
                }
            }
            if let Values::Sparse(sparse) = &mut store.tables[1].values {
                // A replaced initializer is stored in the manifest.
                sparse.initializer.seed = 1;
            }
            let file = files_of(&mut store).lock()[NAME].clone();
            // The file is one block. Cut off its length, its checksum and the empty last block.
            let mut content = file[8..file.len() - 16].to_vec();
            let changed_len =
                changes.iter().rposition(|&change| change != 0).map_or(0, |last| last + 1);
            content.resize(content.len().max(changed_len), 0);
            content.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
            in_blocks(&content)
        }
        [] => Vec::new(),
    };
    let chunk_config = ChunkConfig { inline_bytes: usize::MAX, ..ChunkConfig::TINY };
    let (files, allocator) = (MemoryFiles::default(), Allocator::new(chunk_config, None));
    files.lock().insert(NAME.into(), file);
    let Some(mut store) = files.load(&allocator) else { return false };
    let written = files_of(&mut store);
    assert!(*files_of(&mut written.load(&allocator).unwrap()).lock() == *written.lock());
    true
}

fn in_blocks(content: &[u8]) -> Vec<u8> {
    let mut blocks = BlockWriter::new(Vec::new());
    blocks.write(content).and_then(|()| blocks.finish()).unwrap().0
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    /// Zeros, which are the ordinary choices, with one byte in `rarity` at random.
    fn input(seed: u64, len: usize, rarity: u32) -> Vec<u8> {
        let mut words = ChaCha8Rng::seed_from_u64(seed);
        let mut bytes = vec![0; len];
        for byte in &mut bytes {
            if words.next_u32().is_multiple_of(rarity) {
                *byte = words.next_u32() as u8;
            }
        }
        bytes
    }

    #[test]
    fn no_messages_make_either_side_panic() {
        for side in [0, 1] {
            let play = |&seed: &u64| {
                super::protocol(&[&[side][..], &input(seed, 600, 1 + seed as u32 % 8)].concat())
            };
            let stepped = (0..4000).filter(play).count();
            assert!((20..3980).contains(&stepped), "side {side} took a step in {stepped} cases");
        }
    }

    #[test]
    fn no_checkpoint_makes_the_reader_panic() {
        let read = |&seed: &u64| {
            super::checkpoint(&[&[seed as u8 % 8][..], &input(seed, 400, 200)].concat())
        };
        let accepted = (0..4000).filter(read).count();
        assert!((200..3000).contains(&accepted), "{accepted} were accepted");
    }
}
