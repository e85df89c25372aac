//! Checks each layer's output against values worked out by hand.

use super::*;

/// The output layer and the loss, for a model whose last layer is named `x`.
const HEAD: &str = r#"name = "score", kind = "dense", input = "x", width = 1
    kind = "squared_error", input = "score""#;

fn case(layers: &str, layout: &Layout, rows: usize) -> Case {
    Case::new(&format!("{layers}\n{HEAD}"), layout, rows)
}

/// Makes a case of three samples, whose embedded sequences are (1, 2, −4), empty, and (−1).
fn sequences(layers: &str) -> Case {
    let mut case = case(layers, &table(0, 1, 0), 3);
    case.weights[0] = vec![1.0, 2.0, -4.0, -1.0, 0.0, 0.0, 0.0];
    (case.batch.keys, case.batch.weights, case.batch.field_ends) =
        (vec![0, 1, 2, 3], vec![1.0; 4], vec![3, 3, 4]);
    case
}

/// Two samples, whose left vectors are their numbers and whose right ones are both (3, 4).
fn pair(similarity: &str, loss: &str, numbers: [f32; 4]) -> Case {
    let lines = format!(
        r#"name = "left", kind = "dense", input = "numbers", width = 2
        name = "right", kind = "dense", input = "numbers", width = 2
        name = "alike", inputs = ["left", "right"], {similarity}
        input = "alike", {loss}"#
    );
    let mut case = Case::new(&lines, &table(2, 0, 0), 2);
    case.weights = vec![vec![1.0, 0.0, 0.0, 1.0], vec![0.0; 2], vec![0.0; 4], vec![3.0, 4.0]];
    case.batch.numbers = numbers.into();
    case
}

#[test]
fn an_embedding_weighs_its_rows_and_a_dense_layer_reads_them() {
    let lines = r#"name = "vectors", kind = "embedding", input = "categories", width = 1
        name = "all", kind = "concat", inputs = ["numbers", "vectors"]
        name = "score", kind = "dense", input = "all", width = 2, activation = "relu"
        kind = "cross_entropy", input = "score""#;
    let mut case = Case::new(lines, &table(1, 1, 2), 2);
    (case.batch.numbers, case.batch.keys) = (vec![1.0, -2.0], vec![1, 0, 0]);
    (case.batch.weights, case.batch.field_ends) = (vec![1.0, 0.5, 2.0], vec![2, 3]);
    // The rows of `all` are (1, 20 + 5) and (-2, 20).
    case.weights = vec![vec![10.0, 20.0], vec![1.0, 2.0, 30.0, 1.0], vec![0.5, 0.25]];
    assert_eq!(case.output(), [51.5, 55.25, 38.5, 0.0]);
}

#[test]
fn interactions_multiply_each_pair_of_vectors_once() {
    let lines = r#"name = "fields", kind = "embedding", input = "categories", width = 2
        name = "sum", kind = "fm", inputs = ["numbers", "fields"]
        name = "each", kind = "dot_interaction", inputs = ["numbers", "fields"]
        name = "x", kind = "concat", inputs = ["sum", "each"]"#;
    let mut case = case(lines, &table(2, 3, 0), 1);
    (case.batch.numbers, case.batch.keys) = (vec![1.0, 2.0], vec![0, 1, 2]);
    (case.batch.weights, case.batch.field_ends) = (vec![1.0; 3], vec![1, 2, 3]);
    case.weights[0] = vec![3.0, 4.0, -5.0, 6.0, 10.0, 0.5];
    assert_eq!(
        case.values_of(|op| matches!(op, Op::DotInteraction(_))),
        [11.0, 7.0, 9.0, 11.0, 32.0, -47.0]
    );
    assert_eq!(case.values_of(|op| matches!(op, Op::FactorizationMachine(_))), [23.0]);
}

#[test]
fn a_cross_layer_multiplies_with_the_base_and_adds_its_input() {
    let lines = r#"name = "first", kind = "cross", input = "numbers"
        name = "narrow", kind = "dense", input = "first", width = 1
        name = "x", kind = "cross", input = "first", base = "numbers", projection = "narrow""#;
    let mut case = case(lines, &table(2, 0, 0), 1);
    case.batch.numbers = vec![2.0, -1.0];
    // `first` is (2, −1) × (1 + 1, 4 + 0) + (2, −1) = (6, −5), and `narrow` is 7.
    case.weights[..2].clone_from_slice(&[vec![1.0, 1.0, 3.0, 2.0], vec![1.0, 0.0]]);
    case.weights[2..4].clone_from_slice(&[vec![2.0, 1.0], vec![0.0]]);
    // `x` is (2, −1) × (7 + 0.5, −14 + 0) + (6, −5).
    case.weights[4..6].clone_from_slice(&[vec![1.0, -2.0], vec![0.5, 0.0]]);
    assert_eq!(case.values_of(|op| matches!(op, Op::Sum(_))), [21.0, 9.0]);
}

#[test]
fn pooling_gives_zeros_for_an_empty_sequence() {
    for (pooling, expected) in
        [("sum", [-1.0, 0.0, -1.0]), ("mean", [-1.0 / 3.0, 0.0, -1.0]), ("max", [2.0, 0.0, -1.0])]
    {
        let mut case = sequences(&format!(
            r#"name = "x", kind = "embedding", input = "categories", width = 1, pooling = "{pooling}""#
        ));
        case.weights[1..].clone_from_slice(&[vec![1.0], vec![0.0]]);
        assert_eq!(case.output(), expected, "{pooling}");
    }
}

#[test]
fn a_sequences_windows_stop_at_its_ends() {
    let mut case = sequences(
        r#"name = "words", kind = "embedding", input = "categories", width = 1, pooling = "none"
        name = "windows", kind = "sequence_conv", input = "words", width = 1, size = 4
        name = "x", kind = "sequence_pool", input = "windows", pooling = "sum""#,
    );
    case.weights[1..3].clone_from_slice(&[vec![1000.0, 100.0, 10.0, 1.0], vec![0.0]]);
    let windows = [[0, 1, 2, -4], [1, 2, -4, 0], [2, -4, 0, 0], [0, -1, 0, 0]].concat();
    assert_eq!(
        case.values_of(|op| matches!(op, Op::Windows(_))),
        Vec::from_iter(windows.iter().map(|&x| x as f32))
    );
    assert_eq!(
        case.values_of(|op| matches!(op, Op::Pool(_))),
        [116.0 + 1160.0 + 1600.0, 0.0, -100.0]
    );
}

#[test]
fn the_cosine_of_a_zero_vector_is_zero_and_has_no_gradient() {
    let case =
        pair(r#"kind = "cosine", scale = 5"#, r#"kind = "squared_error""#, [4e30, 3e30, 0.0, 0.0]);
    assert_close(&case.output(), &[4.8, 0.0], 1e-6);

    let mut case = pair(r#"kind = "cosine""#, r#"kind = "squared_error""#, [0.0, 0.0, 1e-30, 0.0]);
    case.batch.sample_weights.clear();
    let (loss, gradients) = case.loss_and_gradients();
    assert_eq!((loss, gradients.concat()), (1.0, vec![0.0; 12]));
}

#[test]
fn in_batch_logits_lose_the_logarithm_of_the_items_count_in_training_only() {
    let mut case =
        pair(r#"kind = "dot""#, r#"kind = "in_batch", item = "id""#, [1.0, 0.0, 0.0, 1.0]);
    case.batch.item_counts = vec![1.0, 100.0];
    assert_close(&case.output(), &[3.0, -1.605_17, 4.0, -0.605_17], 1e-5);
    case.mode = Mode::Testing;
    assert_eq!(case.output(), [3.0, 3.0, 4.0, 4.0]);

    // Another sample with the same item does not count as a negative example.
    case.batch.items = vec![9, 9];
    assert_eq!(case.loss_and_gradients().0, 0.0);
}

#[test]
fn dropout_drops_its_share_anew_for_each_seed_rank_step_and_layer() {
    let is_dropout = |op: &Op| matches!(op, Op::Dropout(_));
    for (rescale, kept, tested) in [("training", 1.25, 1.0), ("testing", 1.0, 0.8)] {
        let layer = format!(
            r#"name = "x", kind = "dropout", input = "numbers", rate = 0.2, rescale = "{rescale}""#
        );
        let after_another = format!(
            "name = 'y', kind = 'relu', input = 'numbers'\n{}",
            layer.replace("numbers", "y")
        );
        let mut later = case(&after_another, &table(100, 0, 0), 100);
        let mut case = case(&layer, &table(100, 0, 0), 100);
        case.batch.numbers.fill(1.0);
        later.batch.numbers.fill(1.0);
        let first = case.values_of(is_dropout);
        assert!(first.iter().all(|&value| value == 0.0 || value == kept));
        assert!((1880..2120).contains(&first.iter().filter(|&&value| value == 0.0).count()));
        assert!(case.values_of(is_dropout) == first && later.values_of(is_dropout) != first);
        for (seed, rank, step) in [(2, 0, 1), (1, 1, 1), (1, 0, 2)] {
            case.mode = Mode::Training { seed, rank, step };
            assert!(case.values_of(is_dropout) != first);
        }
        case.mode = Mode::Testing;
        assert_eq!(case.values_of(is_dropout), [tested; 10_000]);
    }
}

#[test]
fn max_pooling_rounds_its_size_up() {
    let mut case = case(
        r#"name = "x", kind = "max_pool", input = "image", size = 2"#,
        &pictures([2, 3, 3], 0),
        1,
    );
    case.batch.numbers =
        (1..10).chain((1..10).map(|value| -value)).map(|value| value as f32).collect();
    assert_eq!(
        case.values_of(|op| matches!(op, Op::Flatten(..))),
        [5.0, 6.0, 8.0, 9.0, -1.0, -3.0, -7.0, -9.0]
    );
}

#[test]
fn lrn_looks_at_neighbouring_channels_of_the_same_pixel() {
    let layer = r#"name = "x", kind = "lrn", input = "image", size = 3, alpha = 3, beta = 1"#;
    let mut case = case(layer, &pictures([3, 1, 2], 0), 1);
    case.batch.numbers = vec![1.0, 3.0, 2.0, 0.0, 2.0, 1.0];
    let expected = [1.0 / 6.0, 3.0 / 10.0, 2.0 / 10.0, 0.0, 2.0 / 9.0, 1.0 / 2.0];
    assert_close(&case.values_of(|op| matches!(op, Op::Flatten(..))), &expected, 1e-7);
}

#[test]
fn both_ways_of_convolving_match_the_definition() {
    // The first two cases use im2col, and the others Winograd's method.
    for (channels, size, stride, padding) in
        [(3, 4, 3, 2), (1, 3, 1, 1), (32, 3, 1, 1), (32, 3, 1, 2), (48, 5, 1, 0)]
    {
        let (height, width, filters, rows) = (11, 14, 32, 3);
        let layer = format!(
            r#"name = "x", kind = "conv", input = "image", channels = {filters}, size = {size}, stride = {stride}, padding = {padding}"#
        );
        let case = case(&layer, &pictures([channels, height, width], 0), rows);
        let starts = |side: usize| (0..=side + 2 * padding - size).step_by(stride);
        let mut expected = Vec::new();
        for image in case.batch.numbers.chunks(channels * height * width) {
            for (taps, bias) in case.weights[0].chunks(channels * size * size).zip(&case.weights[1])
            {
                for (top, left) in
                    starts(height).flat_map(|top| starts(width).map(move |left| (top, left)))
                {
                    let products = taps.iter().enumerate().filter_map(|(index, tap)| {
                        let y = (top + index / size % size)
                            .checked_sub(padding)
                            .filter(|&y| y < height)?;
                        let x =
                            (left + index % size).checked_sub(padding).filter(|&x| x < width)?;
                        Some(tap * image[(index / size / size * height + y) * width + x])
                    });
                    expected.push(bias + products.sum::<f32>());
                }
            }
        }
        assert_close(&case.values_of(|op| matches!(op, Op::Flatten(..))), &expected, 1e-4);
    }
}
