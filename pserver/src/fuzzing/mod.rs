//! Fuzz targets: any bytes as a checkpoint, or as what a peer sends. None may cause a panic.
//!
//! `ci/fuzz` runs them under libFuzzer, and the tests here on seeded input.

mod answers;
mod input;
mod requests;

use std::sync::Arc;

use outrigger_transport::Pool;

use crate::checkpoint::blocks::BlockWriter;
use crate::checkpoint::format;
use crate::placement::Layout;
use crate::store::{Identity, Store, Values};
use crate::{Decay, Init, Job, Optimizer, Period, Schedule, Shape, Table};
use input::Input;

pub(crate) const LAYOUT: Layout = Layout { dense: 2, sparse: 0 };

pub(crate) fn job() -> Job {
    let (init, optimizer) = (
        Init::Normal { std: 1.0 },
        Optimizer::Adam { rate: 0.1, beta1: 0.9, beta2: 0.9, epsilon: 1.0 },
    );
    let ftrl = Optimizer::Ftrl { rate: 0.1, beta: 1.0, l1: 0.1, l2: 0.1 };
    let schedule = Schedule { warmup: 1, decay: Decay::Cosine { steps: 4, floor: 0.5 } };
    let dense = Table::new("w", Shape::Dense { len: 3 }, init, ftrl);
    let tables = vec![
        Table { l2: 0.1, clip: Some(1.0), schedule, ..dense },
        Table::new("e", Shape::Sparse { width: 2, rows: None }, init, optimizer),
    ];
    Job { checkpoint_period: Period::Exactly(2), ..Job::new(2, tables) }
}

pub(crate) fn first_store(pool: &Pool) -> Store {
    Store::new(Arc::new(Identity { job: job(), place: LAYOUT.place(0), origin: 0, run: 0 }), pool)
        .unwrap()
}

fn bytes_of(store: &mut Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    format::write(store.snapshot().unwrap(), &mut bytes).unwrap();
    bytes
}

/// Plays any trainers to a shard, or any shards to a trainer. Says whether a step got through.
pub fn protocol(data: &[u8]) -> bool {
    let mut input = Input::new(data);
    if input.flag() { requests::play(input) } else { answers::play(input) }
}

/// Reads any bytes as a checkpoint, and says whether they were one.
///
/// The first byte may ask that the rest get right checksums, alone or laid over a real checkpoint
/// by exclusive or, since no fuzzer gets past a checksum by chance.
pub fn checkpoint(data: &[u8]) -> bool {
    let pool = Pool::new();
    let file = match data {
        [0, file @ ..] => file.to_vec(),
        [1, content @ ..] => in_blocks(&[b"OTRGCKPT\x01\0\0\0\0\0\0\0", content].concat()),
        [_, changes @ ..] => {
            let mut store = first_store(&pool);
            if let Values::Sparse(rows) = &mut store.tables[1].values {
                let count_up = |values: &mut [f32]| {
                    (0u8..).zip(values).for_each(|(index, value)| *value = index.into());
                    Ok::<_, crate::Error>(())
                };
                rows.restore(3, count_up).unwrap();
            }
            let file = bytes_of(&mut store);
            // One block: its length in front, and its checksum and the empty last block behind.
            let mut content = file[8..file.len() - 16].to_vec();
            content.resize(content.len().max(changes.len()), 0);
            content.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
            in_blocks(&content)
        }
        [] => Vec::new(),
    };
    let Ok(mut store) = format::read(file.as_slice(), &pool) else { return false };
    let written = bytes_of(&mut store);
    assert!(bytes_of(&mut format::read(written.as_slice(), &pool).unwrap()) == written);
    true
}

fn in_blocks(content: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut blocks = BlockWriter::new(&mut file);
    blocks.write(content).and_then(|()| blocks.finish()).unwrap();
    file
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    /// Zeros, which are the ordinary choices, with one byte in `rarity` at random.
    fn input(seed: u64, len: usize, rarity: u32) -> Vec<u8> {
        let mut words = ChaCha8Rng::seed_from_u64(seed);
        (0..len)
            .map(
                |_| {
                    if words.next_u32().is_multiple_of(rarity) { words.next_u32() as u8 } else { 0 }
                },
            )
            .collect()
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
            super::checkpoint(&[&[seed as u8 % 8][..], &input(seed, 200, 100)].concat())
        };
        let accepted = (0..4000).filter(read).count();
        assert!((200..3000).contains(&accepted), "{accepted} were accepted");
    }
}
