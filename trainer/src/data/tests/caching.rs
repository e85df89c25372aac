//! The cache, and the order in which a pass draws its records.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::data::cache::Cache;
use crate::error::Error;

/// The keys of each batch from `position` to the end of its pass, in windows of 64 KiB.
fn batches(dataset: &Dataset, seed: u64, mut position: Position) -> Vec<(Position, Vec<u64>)> {
    let order = Order::Shuffled { seed, rank: 0 };
    let mut sampler =
        Sampler::new(&dataset.cache, dataset.encoder(dataset.encoding()), order, 64 << 10);
    let mut batch = Batch::default();
    std::iter::from_fn(|| {
        let start = position;
        sampler.fill(&mut batch, 500, &mut position).unwrap();
        (batch.rows() > 0).then(|| (start, batch.keys.clone()))
    })
    .collect()
}

#[test]
fn a_pass_draws_each_record_once_and_resumes_anywhere() {
    let dataset = Scratch::new().train(numbered(0..20_123, 20_123));
    let pass = batches(&dataset, 1, Position::default());
    let mut keys: Vec<u64> = pass.iter().flat_map(|(_, keys)| keys.clone()).collect();
    keys.sort_unstable();
    assert!(keys.into_iter().eq(0..20_123));
    assert!(pass[..40].iter().all(|(_, keys)| keys.len() == 500));

    for step in [1, 17, 40] {
        assert_eq!(batches(&dataset, 1, pass[step].0), pass[step..]);
    }
    assert_ne!(batches(&dataset, 2, Position::default())[0].1, pass[0].1);
    assert_ne!(batches(&dataset, 1, Position::default().next_pass())[0].1, pass[0].1);
}

#[test]
fn a_sorted_file_larger_than_the_window_gives_mixed_batches() {
    // Nine windows of only four blocks each.
    let dataset = Scratch::new().train(numbered(0..21_000, 21_000));
    for (_, keys) in batches(&dataset, 1, Position::default()) {
        let positives = keys.iter().filter(|&&key| key >= 10_500).count();
        assert!((175..=325).contains(&positives), "{positives} of 500");
    }
}

#[test]
fn the_cache_is_reused_until_the_data_or_the_request_changes() {
    let mut scratch = Scratch::new();
    let path = scratch.path("trainer-0/train.cache");
    let inode = || fs::metadata(&path).unwrap().ino();
    let _held_open = scratch.train(PEOPLE);
    let first = inode();
    assert_eq!(read_all(&scratch.train(PEOPLE)).labels, [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(inode(), first);

    let changed = PEOPLE.replacen("Oslo,0", "Oslo,1", 1);
    assert_eq!(read_all(&scratch.train(&changed)).labels, [1.0, 1.0, 1.0, 0.0]);
    scratch.request.options.scaling = Some(Scaling::None);
    assert_eq!(read_all(&scratch.train(&changed)).numbers, [20.0, 40.0, 20.0, 40.0]);
}

#[test]
fn no_damaged_byte_of_the_cache_is_used() {
    let scratch = Scratch::new();
    let path = scratch.path("trainer-0/train.cache");
    let dataset = scratch.train(PEOPLE);
    let (clean, intact) = (read_all(&dataset), fs::read(&path).unwrap());
    let mut noticed_late = 0;
    for offset in 0..intact.len() {
        let mut damaged = intact.clone();
        damaged[offset] ^= 1;
        fs::write(&path, damaged).unwrap();
        // Damage to the summary means that the cache is not opened, and so is rebuilt at once.
        let Some(cache) = Cache::open(&path, &dataset.cache.info().fingerprint) else { continue };
        let (dataset, mut batch) = (Dataset::new(cache), Batch::default());
        let mut sampler = dataset.sampler(dataset.encoding(), Order::AsInFiles);
        match sampler.fill(&mut batch, 4, &mut Position::default()) {
            Ok(()) => assert_eq!(batch, clean, "offset {offset}"),
            Err(error) => {
                assert!(matches!(error, Error::DamagedCache { .. }) && !path.exists());
                noticed_late += 1;
            }
        }
    }
    // Four records of 32 bytes, the block's checksum, and two offsets.
    assert_eq!(noticed_late, 4 * 32 + 4 + 16);
}

#[test]
fn a_cache_that_is_damaged_while_it_is_open_is_rebuilt_unless_the_data_has_changed() {
    let scratch = Scratch::new();
    let path = scratch.path("trainer-0/train.cache");
    let dataset = scratch.train(PEOPLE);
    let clean = read_all(&dataset);
    for damaged in [vec![], vec![7; 4096]] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(read_all(&dataset), clean);
    }

    fs::write(&path, "").unwrap();
    let _changed = scratch.train(PEOPLE.replacen("Oslo,0", "Bergen,1", 1));
    let mut sampler = dataset.sampler(dataset.encoding(), Order::AsInFiles);
    let outcome = sampler.fill(&mut Batch::default(), 4, &mut Position::default());
    assert!(matches!(outcome, Err(Error::DamagedCache { .. })));
}
