//! Every layer and loss against the CPU's, on shapes that no block or tile divides.

use std::path::Path;

use super::*;
use crate::backend::Mode;
use crate::model::ModelFile;

const F32_TOLERANCE: f64 = 1e-4;
const TF32_TOLERANCE: f64 = 2e-2;

const FUNCTIONS: [&str; 3] = ["relu", "tanh", "sigmoid"];
/// The pooling, the similarity and the number of rows of the two-tower models.
const SEQUENCES: [(&str, &str, usize); 3] =
    [("sum", "cosine", 3), ("mean", "dot", 71), ("max", "cosine", 13)];

const IMAGES: &str = r#"name = "c1", kind = "conv", input = "image", channels = 5, size = 2, activation = "relu"
    name = "c2", kind = "conv", input = "c1", channels = 7, CONV
    name = "bent", kind = "tanh", input = "c2"
    name = "both", kind = "sum", inputs = ["c2", "bent"]
    name = "dropped", kind = "dropout", input = "both", rate = 0.3, rescale = "testing"
    name = "norm", kind = "lrn", input = "dropped", LRN
    name = "pool", kind = "max_pool", input = "norm", POOL
    name = "score", kind = "dense", input = "pool", width = "logits"
    kind = "cross_entropy", input = "score""#;

/// One image feeds two convolutions that share their filters, so both gradients are added to.
const FORKED: &str = r#"name = "c1", kind = "conv", input = "image", channels = 3, size = 1, activation = "tanh"
    name = "c2", kind = "conv", input = "c1", channels = 4, size = 3, padding = 2
    name = "c3", kind = "conv", input = "c1", channels = 4, size = 3, stride = 3, share = "c2"
    name = "both", kind = "concat", inputs = ["c2", "c3", "numbers"]
    name = "score", kind = "dense", input = "both", width = "logits"
    kind = "cross_entropy", input = "score""#;

const WORDS: &str = r#"name = "words", kind = "embedding", input = "categories", width = 5, pooling = "none"
    name = "dropped", kind = "dropout", input = "words", rate = 0.4
    name = "wide", kind = "sequence_conv", input = "dropped", size = 9, width = 3
    name = "pooled", kind = "sequence_pool", input = "wide", pooling = "mean"
    name = "each", kind = "embedding", input = "categories", width = 5, pooling = "max", share = "words"
    name = "both", kind = "concat", inputs = ["pooled", "each"]
    name = "score", kind = "dense", input = "both", width = "logits"
    kind = "cross_entropy", input = "score""#;

/// Compares each case with the CPU, on one GPU and on several. Prints the largest distance.
fn check(what: &str, uses_tf32: bool, cases: impl IntoIterator<Item = (String, Case)>) {
    let (tolerance, mut worst) = (if uses_tf32 { TF32_TOLERANCE } else { F32_TOLERANCE }, 0.0f64);
    for (context, case) in cases {
        for ids in [&[0][..], &three_gpus()] {
            worst = worst.max(compare(&context, &case, ids, uses_tf32, tolerance));
        }
    }
    println!("figure: {what} are within {worst:.1e} of the CPU's, against {tolerance:e}");
}

fn images(conv: &str, lrn: &str, pool: &str) -> String {
    IMAGES.replace("CONV", conv).replace("LRN", lrn).replace("POOL", pool)
}

/// A new kind of layer fails here until a test below compares it.
#[test]
fn the_compared_models_have_every_kind_of_layer() {
    let unknown = ModelFile::parse(Path::new("model.toml"), "layer = [{ kind = '?' }]".to_owned());
    let refusal = unknown.err().unwrap().to_string();
    let kinds = Vec::from_iter(refusal.split('`').skip(3).step_by(2));
    assert!(kinds.contains(&"dense") && kinds.contains(&"cross"), "{refusal}");
    let mut models = [IMAGES, FORKED, WORDS, INTERACTIONS].concat();
    models.extend(FUNCTIONS.map(|function| VECTORS.replace("FUNCTION", function)));
    models.extend(SEQUENCES.map(|(pooling, similarity, _)| towers(pooling, similarity, "")));
    for kind in kinds {
        assert!(models.contains(&format!("kind = \"{kind}\"")), "no model has {kind}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn vector_layers_match_the_cpu() {
    let shapes =
        [(table(3, 2, 2), 1), (table(19, 0, 131), 37), (table(0, 1, 3), 2), (table(2, 3, 2), 1061)];
    let cases = FUNCTIONS.iter().flat_map(|function| {
        shapes.iter().map(move |(layout, rows)| {
            let case = Case::new(&VECTORS.replace("FUNCTION", function), layout, *rows);
            (format!("{function}, {rows} rows"), case)
        })
    });
    check("vector layers", false, cases);
}

#[test]
#[ignore = "needs a GPU"]
fn interactions_match_the_cpu() {
    let shapes = [
        ("3", table(3, 3, 2), 1),
        ("19", table(5, 11, 3), 37),
        ("1", table(2, 1, 2), 1061),
        ("2", table(2, 0, 3), 2),
    ];
    let cases = shapes.map(|(width, layout, rows)| {
        (format!("width {width}"), Case::new(&INTERACTIONS.replace("WIDTH", width), &layout, rows))
    });
    check("interactions", false, cases);
}

#[test]
#[ignore = "needs a GPU"]
fn sequence_layers_and_every_loss_match_the_cpu() {
    let losses = [
        r#"kind = "cross_entropy", input = "alike""#,
        r#"kind = "squared_error", input = "alike""#,
        IN_BATCH,
        r#"name = "other", kind = "dot", inputs = ["right", "right"]
           kind = "pairwise", inputs = ["alike", "other"]"#,
    ];
    let mut cases = Vec::new();
    for (pooling, similarity, rows) in SEQUENCES {
        for loss in losses {
            let case = Case::new(&towers(pooling, similarity, loss), &table(0, 2, 2), rows);
            cases.push((format!("{pooling}, {similarity}, {loss}"), case));
        }
    }
    cases.push(("words".to_owned(), Case::new(WORDS, &table(0, 3, 4), 11)));
    check("sequence layers and losses", false, cases);
}

#[test]
#[ignore = "needs a GPU"]
fn a_batch_without_keys_and_a_vector_without_direction_match_the_cpu() {
    let mut keyless = Case::new(WORDS, &table(0, 3, 4), 4);
    keyless.batch.field_ends.fill(0);
    keyless.batch.keys.clear();
    keyless.weights[0].clear();
    let cosine = towers("sum", "cosine", r#"kind = "cross_entropy", input = "alike""#);
    // The fourth field has no key, so the second sample's right tower gives its bias alone.
    let mut zero = Case::new(&cosine, &table(0, 2, 2), 5);
    zero.weights.last_mut().unwrap().fill(0.0);
    check("empty inputs", false, [("no keys".to_owned(), keyless), ("zero".to_owned(), zero)]);
}

#[test]
#[ignore = "needs a GPU"]
fn image_layers_match_the_cpu() {
    let shapes = [
        ("size = 3, padding = 1", "alpha = 2", "size = 3, stride = 2", 5),
        ("size = 4, stride = 2, padding = 3", "size = 3, alpha = 1, beta = 0.5", "size = 2", 35),
        ("size = 5, stride = 3", "size = 17, alpha = 3", "size = 1, stride = 2", 1),
        ("size = 1", "size = 1, alpha = 1", "size = 4, stride = 1", 2),
    ];
    let cases = shapes.map(|(conv, lrn, pool, rows)| {
        (conv.to_owned(), Case::new(&images(conv, lrn, pool), &pictures([2, 13, 10], 3), rows))
    });
    let others = [
        ("forked".to_owned(), Case::new(FORKED, &pictures([1, 37, 29], 5), 3)),
        ("wide".to_owned(), Case::new(LARGE, &pictures([3, 11, 13], 3), 7)),
    ];
    check("image layers", false, cases.into_iter().chain(others));
}

/// This test uses only smooth models, since a rounding that flips a ReLU or a maximum can change a
/// small model's gradients arbitrarily.
#[test]
#[ignore = "needs a GPU"]
fn products_in_tf32_match_the_cpu_to_its_precision() {
    let cases = [
        ("vectors", Case::new(&VECTORS.replace("FUNCTION", "tanh"), &table(19, 2, 131), 37)),
        ("towers", Case::new(&towers("mean", "dot", IN_BATCH), &table(0, 2, 2), 71)),
        ("forked", Case::new(FORKED, &pictures([1, 37, 29], 5), 3)),
        ("wide", Case::new(LARGE, &pictures([3, 11, 13], 3), 7)),
    ];
    check("layers in TF32", true, cases.map(|(name, case)| (name.to_owned(), case)));
}

#[test]
#[ignore = "needs a GPU"]
fn outputs_in_testing_match_the_cpu_and_follow_the_weights() {
    let cases = [
        Case::new(&images("size = 3", "alpha = 1", "size = 2"), &pictures([2, 9, 8], 3), 5),
        Case::new(&towers("max", "cosine", IN_BATCH), &table(0, 2, 2), 4),
    ];
    for mut case in cases {
        case.mode = Mode::Testing;
        let (network, mut pooled) =
            (&mut network(&case, &three_gpus(), false), PooledCase::new(&case));
        let expected = case.values().swap_remove(case.graph.output);
        for _ in 0..2 {
            assert!(
                distance(network.outputs(pooled.inputs()).unwrap(), &expected, 0.1) < F32_TOLERANCE
            );
        }
        // The pool would lend the same addresses again if the network did not hold them.
        pooled.weights.clear();
        pooled.weights = case
            .weights
            .iter()
            .map(|values| pooled.pool.take_zeroed(4 * values.len()).unwrap().freeze())
            .collect();
        assert!(network.outputs(pooled.inputs()).unwrap().iter().all(|&output| output == 0.0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_nan_reaches_the_gradient_through_relu_and_pooling() {
    let mut case =
        Case::new(&images("size = 3", "alpha = 1", "size = 2"), &pictures([2, 9, 8], 3), 2);
    case.batch.numbers[20] = f32::NAN;
    let (loss, gradients) =
        PooledCase::new(&case).loss_and_gradients(&mut network(&case, &[0], true));
    assert!(loss.is_nan() && gradients.last().unwrap().iter().all(|slope| slope.is_nan()));
}
