//! Tables that are long enough to be read and batched in many chunks, by several threads.

use std::num::NonZeroUsize;

use super::*;
use crate::batch_source::BatchSource;

/// A chunk has at most 2,048 rows.
const ROWS: u64 = 30_000;

/// Row `number` holds its own number. Every seventh row has a quoted value of two lines.
fn numbered_row(number: u64) -> String {
    let city = if number % 7 == 6 { "\"Os\nlo\"" } else { "Rome" };
    format!("{number},{city},{}", number % 2)
}

/// The table of numbered rows, in which some rows are replaced.
fn table_with(replaced: &[(u64, &str)]) -> String {
    rows("x,city,label", ROWS, |number| match replaced.iter().find(|row| row.0 == number) {
        Some((_, row)) => (*row).to_owned(),
        None => numbered_row(number),
    })
}

fn unscaled() -> Scratch {
    Scratch::with("scaling = 'none'\nnumeric = ['x']")
}

#[test]
fn records_keep_the_order_of_the_file() {
    let batch = read_all(&unscaled().train(table_with(&[])));
    assert!(batch.numbers.iter().copied().eq((0..ROWS).map(|number| number as f32)));
    assert!(batch.labels.iter().copied().eq((0..ROWS).map(|number| (number % 2) as f32)));
    assert!(batch.keys.iter().map(|&key| key == ROME).eq((0..ROWS).map(|number| number % 7 != 6)));
}

#[test]
fn the_first_problem_in_the_file_is_reported_whichever_thread_finds_it() {
    let (bad, unclosed) = ("1,Rome", "1,\"Rome,0");
    // Row 14,000 follows the header and 2,000 rows of two lines.
    for later in [14_001, 14_400, ROWS - 1] {
        let message = unscaled().refusal(table_with(&[(14_000, bad), (later, unclosed)]));
        assert!(message.starts_with("train:16002: the line has 2 field(s)"), "{message}");
    }
    let text = table_with(&[(14_000, bad), (ROWS - 1, unclosed)]);
    let message = unscaled().skipping_bad_lines().refusal(text);
    assert!(message.starts_with("train:34286: a quote in this row is never closed"), "{message}");
}

#[test]
fn bad_lines_are_skipped_in_every_chunk() {
    let bad: Vec<_> = (0..ROWS).step_by(1000).map(|number| (number, "1,Rome")).skip(1).collect();
    let train = unscaled().skipping_bad_lines().train(table_with(&bad));
    assert_eq!(train.size().skipped, 29);
    let kept = (0..ROWS).filter(|number| number % 1000 != 0 || *number == 0);
    assert!(read_all(&train).numbers.into_iter().eq(kept.map(|number| number as f32)));
}

#[test]
fn libsvm_and_slot_files_keep_their_order_and_their_line_numbers() {
    let lines = |line: fn(u64) -> String| (0..ROWS).map(line).collect::<String>();
    let libsvm = lines(|number| format!("{} {number}:{}\n", number % 2, number + 1));
    let batch = read_all(&Scratch::new().train(&libsvm));
    assert!(batch.keys.into_iter().eq(0..ROWS));
    assert!(batch.weights.into_iter().eq((1..=ROWS).map(|number| number as f32)));
    let slots = lines(|number| format!("label:{} x:{number}\n", number % 2));
    let batch = read_all(&unscaled().train(&slots));
    assert!(batch.numbers.into_iter().eq((0..ROWS).map(|number| number as f32)));
    for (scratch, text) in [(Scratch::new(), libsvm), (unscaled(), slots)] {
        let message = scratch.refusal(format!("{text}1 stray\n{text}"));
        assert!(message.starts_with("train:30001: \"stray\" is not a"), "{message}");
    }
}

#[test]
fn a_value_in_any_chunk_decides_the_schema() {
    assert_eq!(types(&unscaled().train(table_with(&[])))[0], ValueType::Integer);
    for number in [0, 14_000, ROWS - 1] {
        let train = unscaled().train(table_with(&[(number, "0.5,Rome,1")]));
        assert_eq!(types(&train)[0], ValueType::Float, "row {number}");
    }
}

#[test]
fn a_run_of_empty_rows_that_fills_several_parts_is_scored_row_by_row() {
    let scratch = unscaled();
    let train = scratch.train(table_with(&[]));
    let text = format!("x,city\n1,Rome\n{}2,Rome\n", ",\n".repeat(50_000));
    let expected = [&[1.0][..], &vec![0.0; 50_000], &[2.0]].concat();
    assert!(scratch.scored(text, &train).unwrap().numbers == expected);
}

#[test]
fn batches_and_positions_are_the_same_when_they_are_built_ahead() {
    let train = unscaled().train(table_with(&[]));
    let rest_of_pass = |builds_ahead: bool, from: Position| {
        let sampler = train.sampler(train.encoding(), Order::Shuffled { seed: 1, rank: 0 });
        let mut source = BatchSource::new(vec![sampler], &[], 128, NonZeroUsize::MIN, None);
        source.builds_ahead = builds_ahead;
        let mut taken = Vec::<(Batch, Position)>::new();
        let outcome = source.with_batches(vec![from], |batches| {
            while taken.last().is_none_or(|(batch, _)| batch.rows() > 0) {
                let mut prepared = Default::default();
                batches.next_batch(&mut prepared)?;
                taken.push((prepared.batch.clone(), prepared.position_after));
            }
            Ok(())
        });
        outcome.map(|()| taken).unwrap()
    };
    let on_demand = rest_of_pass(false, Position::default());
    // There are 234 full batches, a short one and an empty one.
    assert_eq!(on_demand.len(), 236);
    assert!(rest_of_pass(true, Position::default()) == on_demand);
    // A restart after batch 100 goes on with batch 101, although later ones had been built.
    assert!(rest_of_pass(true, on_demand[99].1) == on_demand[100..]);
}
