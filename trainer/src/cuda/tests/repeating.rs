//! The bits depend on the inputs alone, and a steady job allocates nothing.

use super::*;
use crate::cpu::tests::KEYS;
use crate::cuda::api::allocations;
use crate::error::Error;

/// Each with a large batch and a small one. The first has tables that are pinned, and others.
fn pairs() -> [[Case; 2]; 2] {
    let towers = towers("max", "cosine", IN_BATCH);
    [(LARGE, pictures([3, 11, 13], 3), 7), (&towers, table(0, 2, 0), 301)]
        .map(|(lines, layout, rows)| [rows, 2].map(|rows| Case::new(lines, &layout, rows)))
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_has_the_same_bits_whatever_ran_before() {
    for cases in pairs() {
        for (ids, uses_tf32) in [(&[0][..], true), (&[0], false), (&several(), true)] {
            let feeds = cases.each_ref().map(Feed::new);
            let fresh =
                feeds.each_ref().map(|feed| feed.lesson(&mut network(feed.case, ids, uses_tf32)));
            let used = &mut network(&cases[0], ids, uses_tf32);
            for index in [1, 0, 0, 1] {
                assert!(feeds[index].lesson(used) == fresh[index], "{ids:?}, TF32 {uses_tf32}");
                assert_eq!(feeds[index].loss_without_copies(used), fresh[index].0);
                used.outputs(feeds[1 - index].work()).unwrap();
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
    let (network, mut feed) = (&mut network(&case, &several(), true), Feed::new(&case));
    let expected = feed.lesson(network);
    feed.weights[0] = feed.pool.copy(&reversed(&case.weights[0])).unwrap();
    feed.keys[0].slots.iter_mut().for_each(|slot| *slot = KEYS as u32 - 1 - *slot);
    let mut found = feed.lesson(network);
    assert!(found != expected);
    found.1[0] = reversed(&found.1[0]);
    assert!(found == expected);
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_is_allocated_or_pinned_after_the_first_step() {
    for cases in pairs() {
        let (feeds, before) = (cases.each_ref().map(Feed::new), allocations::COUNT.get());
        let network = &mut network(&cases[0], &several(), true);
        let mut counts = [0; 2];
        for count in &mut counts {
            feeds.iter().for_each(|feed| drop(feed.lesson(network)));
            *count = allocations::COUNT.get() - before;
        }
        assert!(counts[0] > 0 && counts[1] == counts[0], "{counts:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_are_offered_whole_from_the_last_layer_on_and_a_refusal_leaves_no_trace() {
    let [[case, _], _] = pairs();
    let (network, feed) = (&mut network(&case, &several(), true), Feed::new(&case));
    let mut offered = Vec::new();
    let lesson = feed.try_lesson(network, &mut |table, gradient| {
        offered.push((table, gradient.as_slice::<f32>().to_vec()));
        Ok(())
    });
    let lesson = lesson.unwrap();
    assert!(offered.iter().map(|(table, _)| *table).eq([8, 9, 6, 7, 4, 5, 2, 3, 0, 1]));
    assert!(offered.iter().all(|(table, gradient)| *gradient == lesson.1[*table]));

    let refused =
        feed.try_lesson(network, &mut |_, _| Err(outrigger_pserver::Error::StartOver.into()));
    assert!(matches!(refused, Err(Error::Pserver(outrigger_pserver::Error::StartOver))));
    assert!(feed.lesson(network) == lesson);
}
