//! The bits depend on the inputs alone, and a steady job allocates nothing.

use super::*;
use crate::cpu::tests::KEYS;
use crate::cuda::api::{allocations, is_pinned};
use crate::error::Error;

/// Two models, each with a large batch and a small one. The first model has both pinned and staged
/// tables.
fn large_and_small_cases() -> [[Case; 2]; 2] {
    let towers = towers("max", "cosine", IN_BATCH);
    [(LARGE, pictures([3, 11, 13], 3), 7), (&towers, table(0, 2, 0), 301)]
        .map(|(lines, layout, rows)| [rows, 2].map(|rows| Case::new(lines, &layout, rows)))
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_has_the_same_bits_whatever_ran_before() {
    for cases in large_and_small_cases() {
        for (ids, uses_tf32) in [(&[0][..], true), (&[0], false), (&three_gpus(), true)] {
            let pooled_cases = cases.each_ref().map(PooledCase::new);
            let fresh = pooled_cases
                .each_ref()
                .map(|pooled| pooled.loss_and_gradients(&mut network(pooled.case, ids, uses_tf32)));
            let reused_network = &mut network(&cases[0], ids, uses_tf32);
            for index in [1, 0, 0, 1] {
                assert!(
                    pooled_cases[index].loss_and_gradients(reused_network) == fresh[index],
                    "{ids:?}, TF32 {uses_tf32}"
                );
                assert_eq!(pooled_cases[index].loss_without_copies(reused_network), fresh[index].0);
                reused_network.outputs(pooled_cases[1 - index].inputs()).unwrap();
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_bits_do_not_depend_on_the_order_in_which_the_shards_give_rows() {
    let case = Case::new(&towers("mean", "cosine", IN_BATCH), &table(0, 2, 0), 301);
    let reversed =
        |rows: &[f32]| rows.rchunks(rows.len() / KEYS as usize).collect::<Vec<_>>().concat();
    let (network, mut pooled) = (&mut network(&case, &three_gpus(), true), PooledCase::new(&case));
    let expected = pooled.loss_and_gradients(network);
    pooled.weights[0] = pooled.pool.copy(&reversed(&case.weights[0])).unwrap();
    pooled.keys[0].slots.iter_mut().for_each(|slot| *slot = KEYS as u32 - 1 - *slot);
    let mut found = pooled.loss_and_gradients(network);
    assert!(found != expected);
    found.1[0] = reversed(&found.1[0]);
    assert!(found == expected);
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_is_allocated_or_pinned_after_the_first_step() {
    for cases in large_and_small_cases() {
        let (pooled_cases, before) =
            (cases.each_ref().map(PooledCase::new), allocations::COUNT.get());
        let network = &mut network(&cases[0], &three_gpus(), true);
        let mut counts = [0; 2];
        for count in &mut counts {
            for pooled in &pooled_cases {
                pooled.loss_and_gradients(network);
            }
            *count = allocations::COUNT.get() - before;
        }
        assert!(counts[0] > 0 && counts[1] == counts[0], "{counts:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_large_batch_is_read_in_place_from_its_pinned_buffer() {
    let case = Case::new(&VECTORS.replace("FUNCTION", "tanh"), &table(300, 1, 2), 301);
    let pooled = PooledCase::new(&case);
    assert!(!is_pinned(&pooled.numbers));
    pooled.loss_and_gradients(&mut network(&case, &[0], true));
    assert!(is_pinned(&pooled.numbers));
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_are_offered_whole_from_the_last_layer_on_and_a_refusal_leaves_no_trace() {
    let [[case, _], _] = large_and_small_cases();
    let (network, pooled) = (&mut network(&case, &three_gpus(), true), PooledCase::new(&case));
    let mut offered = Vec::new();
    let loss_and_gradients = pooled.try_loss_and_gradients(network, &mut |table, gradient| {
        offered.push((table, gradient.as_slice::<f32>().to_vec()));
        Ok(())
    });
    let loss_and_gradients = loss_and_gradients.unwrap();
    assert!(offered.iter().map(|(table, _)| *table).eq([8, 9, 6, 7, 4, 5, 2, 3, 0, 1]));
    assert!(offered.iter().all(|(table, gradient)| *gradient == loss_and_gradients.1[*table]));

    let refused = pooled.try_loss_and_gradients(network, &mut |_, _| {
        Err(outrigger_pserver::Error::StartOver.into())
    });
    assert!(matches!(refused, Err(Error::Pserver(outrigger_pserver::Error::StartOver))));
    assert!(pooled.loss_and_gradients(network) == loss_and_gradients);
}
