use std::sync::Arc;

use outrigger_transport::Pool;

use super::blocks::BlockWriter;
use super::format::{self, ReadError};
use crate::placement::Layout;
use crate::store::{Identity, Part, Push, RowSums, Step, Store};
use crate::wire::StepKind;
use crate::{Init, Job, Optimizer, Shape, Table};

fn store(dense_len: u64, pool: &Pool) -> Store {
    let (init, optimizer) =
        (Init::Uniform { bound: 1.0 }, Optimizer::Momentum { rate: 0.5, momentum: 0.5 });
    let table = |name: &str, shape| Table::new(name, shape, init, optimizer);
    let tables = vec![
        table("w", Shape::Dense { len: dense_len }),
        table("e", Shape::Sparse { width: 2, rows: None }),
    ];
    let place = Layout { dense: 1, sparse: 0 }.place(0);
    Store::new(Arc::new(Identity { job: Job::new(1, tables), place, origin: 1, run: 2 }), pool)
        .unwrap()
}

fn step(store: &mut Store, dense_len: usize, keys: &[u64], pool: &Pool) {
    let part = |keys: &[u64], len| Part {
        keys: pool.copy(keys).unwrap(),
        values: pool.copy(&vec![1.0f32; len]).unwrap(),
    };
    let parts = [(0, part(&[], dense_len)), (1, part(keys, 2 * keys.len()))].into();
    let mut step = Step::begin(
        store,
        StepKind::Update,
        vec![Push { parts, weight: 1, state: pool.copy(b"state").unwrap() }],
    );
    while !step.work(store, &mut RowSums::default(), pool).unwrap() {}
}

fn bytes_of(store: &mut Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    format::write(store.snapshot().unwrap(), &mut bytes).unwrap();
    bytes
}

#[test]
fn a_snapshot_keeps_its_version_while_the_store_moves_on() {
    let pool = Pool::new();
    let mut store = store(300_000, &pool);
    step(&mut store, 300_000, &Vec::from_iter(0..40_000), &pool);
    let (expected, snapshot) = (bytes_of(&mut store), store.snapshot().unwrap());
    step(&mut store, 300_000, &Vec::from_iter(30_000..70_000), &pool);

    let mut written = Vec::new();
    format::write(snapshot, &mut written).unwrap();
    assert!(written == expected);
    let mut loaded = format::read(written.as_slice(), &pool).unwrap();
    assert_eq!(
        (loaded.version(), &*loaded.states[&0], loaded.sparse(1).unwrap().len()),
        (1, &b"state"[..], 40_000)
    );
    step(&mut loaded, 300_000, &Vec::from_iter(30_000..70_000), &pool);
    assert!(bytes_of(&mut loaded) == bytes_of(&mut store));
}

#[test]
fn every_flipped_bit_and_every_cut_is_damage() {
    let pool = Pool::new();
    let mut store = store(3, &pool);
    step(&mut store, 3, &[5, 6], &pool);
    let bytes = bytes_of(&mut store);
    let is_damaged =
        |bytes: &[u8]| matches!(format::read(bytes, &pool), Err(ReadError::Damaged(_)));
    assert!(!is_damaged(&bytes) && is_damaged(&[&bytes[..], &[0]].concat()));
    for bit in 0..8 * bytes.len() {
        let mut flipped = bytes.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(is_damaged(&flipped) && is_damaged(&bytes[..bit / 8]), "bit {bit}");
    }
}

#[test]
fn a_later_format_is_not_taken_for_damage() {
    let mut bytes = Vec::new();
    let mut blocks = BlockWriter::new(&mut bytes);
    blocks.write(b"OTRGCKPT\x02\0\0\0\0\0\0\0").unwrap();
    blocks.finish().unwrap();
    assert!(matches!(format::read(bytes.as_slice(), &Pool::new()), Err(ReadError::NewerFormat(2))));
}
