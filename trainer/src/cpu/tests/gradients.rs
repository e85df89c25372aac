//! Checks every layer's backward pass against finite differences, and that the number of threads
//! does not change the bits.

use super::*;

/// A model with every vector layer. Tests replace `FUNCTION` with an activation.
pub(crate) const VECTORS: &str = r#"name = "apart", kind = "embedding", input = "categories", width = 2
    name = "merged", kind = "embedding", input = "categories", width = 3, merge = true
    name = "scaled", kind = "dense", input = "numbers", width = 3, activation = "FUNCTION"
    name = "again", kind = "dense", input = "merged", width = 3, activation = "FUNCTION"
    name = "twice", kind = "dense", input = "again", width = 3, share = "again"
    name = "added", kind = "sum", inputs = ["twice", "scaled", "twice"]
    name = "all", kind = "concat", inputs = ["numbers", "apart", "added", "scaled"]
    name = "dropped", kind = "dropout", input = "all", rate = 0.25
    name = "hidden", kind = "dense", input = "dropped", width = 24
    name = "bent", kind = "FUNCTION", input = "hidden"
    name = "score", kind = "dense", input = "bent", width = "logits"
    kind = "cross_entropy", input = "score""#;

/// A model with every layer that multiplies features. Tests replace `WIDTH`. Several layers read the
/// same input, so its gradient is added to, and the first cross layer's base needs no gradient.
pub(crate) const INTERACTIONS: &str = r#"name = "fields", kind = "embedding", input = "categories", width = WIDTH, pooling = "mean"
    name = "crossed", kind = "cross", input = "numbers"
    name = "bottom", kind = "dense", input = "crossed", width = WIDTH, activation = "tanh"
    name = "second", kind = "fm", inputs = ["fields"]
    name = "alone", kind = "dot_interaction", inputs = ["fields"]
    name = "third", kind = "fm", inputs = ["fields", "bottom"]
    name = "pairs", kind = "dot_interaction", inputs = ["bottom", "fields"]
    name = "last", kind = "fm", inputs = ["fields"]
    name = "all", kind = "concat", inputs = ["second", "alone", "third", "pairs", "last", "bottom"]
    name = "bent", kind = "tanh", input = "all"
    name = "full", kind = "cross", input = "bent"
    name = "narrow", kind = "dense", input = "full", width = 2, activation = "tanh"
    name = "low", kind = "cross", input = "full", base = "bent", projection = "narrow"
    name = "score", kind = "dense", input = "low", width = "logits"
    kind = "cross_entropy", input = "score""#;

/// A two-tower model without its loss. Tests replace `POOLING` and `SIMILARITY`.
pub(crate) const TOWERS: &str = r#"name = "a_words", kind = "embedding", input = "a.categories", width = 3, pooling = "none"
    name = "b_words", kind = "embedding", input = "b.categories", width = 3, pooling = "POOLING", share = "a_words"
    name = "three", kind = "sequence_conv", input = "a_words", size = 3, width = 2, activation = "tanh"
    name = "four", kind = "sequence_conv", input = "a_words", size = 4, width = 2
    name = "both", kind = "concat", inputs = ["three", "four"]
    name = "each", kind = "dense", input = "both", width = 3
    name = "left", kind = "sequence_pool", input = "each", pooling = "POOLING"
    name = "right", kind = "dense", input = "b_words", width = 3, activation = "tanh"
    name = "alike", kind = "SIMILARITY", inputs = ["left", "right"], scale = 2"#;

/// These layers are large enough to be shared among threads, and to use Winograd's method.
pub(crate) const LARGE: &str = r#"name = "c1", kind = "conv", input = "image", channels = 32, size = 3, padding = 1, activation = "tanh"
    name = "norm", kind = "lrn", input = "c1", alpha = 1
    name = "c2", kind = "conv", input = "norm", channels = 48, size = 5, padding = 1, activation = "tanh"
    name = "c3", kind = "conv", input = "c2", channels = 32, size = 3, padding = 1
    name = "hidden", kind = "dense", input = "c3", width = 300, activation = "sigmoid"
    name = "score", kind = "dense", input = "hidden", width = "logits"
    kind = "cross_entropy", input = "score""#;

impl Case {
    /// Estimates the loss's derivative along `direction` in one parameter, by central differences.
    fn slope(
        &self,
        network: &mut Network<'_>,
        table: usize,
        direction: &[f32],
        epsilon: f32,
    ) -> f32 {
        let mut loss_at = |epsilon: f32| {
            let mut weights = self.weights.clone();
            matrix::add_scaled(&mut weights[table], epsilon, direction);
            self.differentiate(network, &weights).0
        };
        (loss_at(epsilon) - loss_at(-epsilon)) as f32 / (2.0 * epsilon)
    }

    /// Compares the gradient of every weight with its finite-difference estimate.
    fn check_every_value(&self, context: &str) {
        let network = &mut self.network();
        for (table, gradient) in self.loss_and_gradients().1.iter().enumerate() {
            let name = &self.graph.parameters[table].table.name;
            assert!(
                gradient.iter().any(|slope| slope.abs() > 2e-3),
                "{context}: {name} is too flat to check"
            );
            for (index, &slope) in gradient.iter().enumerate() {
                let direction: Vec<_> =
                    (0..gradient.len()).map(|other| f32::from(other == index)).collect();
                // The larger epsilon may cross a kink, and the smaller one has more noise.
                let estimates =
                    [2e-3, 3e-4].map(|epsilon| self.slope(network, table, &direction, epsilon));
                let is_close =
                    |estimate: &f32| (estimate - slope).abs() < 5e-4 + 5e-3 * slope.abs();
                assert!(
                    estimates.iter().any(is_close),
                    "{context}: {name}[{index}] is {slope}, not {estimates:?}"
                );
            }
        }
    }
}

#[test]
fn vector_layers_match_finite_differences() {
    for function in ["relu", "tanh", "sigmoid"] {
        for layout in [table(3, 2, 2), table(3, 0, 3), table(0, 1, 3)] {
            let case = Case::new(&VECTORS.replace("FUNCTION", function), &layout, 5);
            case.check_every_value(&format!("{function}, {layout:?}"));
        }
    }
}

#[test]
fn interactions_match_finite_differences() {
    for (width, layout) in [
        ("3", table(3, 3, 2)),
        ("17", table(1, 2, 3)),
        ("1", table(2, 1, 2)),
        ("2", table(2, 0, 3)),
    ] {
        let case = Case::new(&INTERACTIONS.replace("WIDTH", width), &layout, 5);
        case.check_every_value(&format!("width {width}, {layout:?}"));
    }
}

#[test]
fn sequence_layers_and_every_loss_match_finite_differences() {
    let losses = [
        r#"kind = "cross_entropy", input = "alike""#,
        r#"kind = "squared_error", input = "alike""#,
        r#"kind = "in_batch", input = "alike", item = "b""#,
        r#"name = "other", kind = "dot", inputs = ["right", "right"]
           kind = "pairwise", inputs = ["alike", "other"]"#,
    ];
    for (pooling, similarity) in [("sum", "cosine"), ("mean", "dot"), ("max", "cosine")] {
        for loss in losses {
            let towers = TOWERS.replace("POOLING", pooling).replace("SIMILARITY", similarity);
            let case = Case::new(&format!("{towers}\n{loss}"), &table(0, 2, 2), 6);
            case.check_every_value(&format!("{pooling}, {similarity}, {loss}"));
        }
    }
}

#[test]
fn image_layers_match_finite_differences() {
    for (conv, lrn, pool) in [
        ("size = 3, padding = 1", "alpha = 2", "size = 3, stride = 2"),
        ("size = 4, stride = 2, padding = 3", "size = 3, alpha = 1, beta = 0.5", "size = 2"),
    ] {
        let lines = format!(
            r#"name = "c1", kind = "conv", input = "image", channels = 3, size = 2, activation = "tanh"
            name = "c2", kind = "conv", input = "c1", channels = 6, {conv}
            name = "norm", kind = "lrn", input = "c2", {lrn}
            name = "pool", kind = "max_pool", input = "norm", {pool}
            name = "score", kind = "dense", input = "pool", width = "logits"
            kind = "cross_entropy", input = "score""#
        );
        Case::new(&lines, &pictures([2, 7, 6], 3), 2).check_every_value(conv);
    }
}

#[test]
fn large_layers_match_finite_differences_along_their_gradient() {
    let case = Case::new(LARGE, &pictures([3, 11, 13], 3), 35);
    let network = &mut case.network();
    for (table, gradient) in case.loss_and_gradients().1.iter().enumerate() {
        let norm = dot(gradient, gradient).sqrt() as f32;
        // Random signs would give too small a slope to measure.
        let slope = case.slope(network, table, gradient, 0.01 / norm) / norm;
        assert!(
            (slope / norm - 1.0).abs() < 2e-3,
            "parameter {table} has a slope of {slope}, not {norm}"
        );
    }
}

#[test]
fn the_bits_do_not_depend_on_the_threads() {
    for mut case in [
        Case::new(LARGE, &pictures([3, 11, 13], 3), 35),
        Case::new(&INTERACTIONS.replace("WIDTH", "67"), &table(2, 12, 2), 131),
    ] {
        let alone = case.loss_and_gradients();
        for threads in [2, 5] {
            case.threads = threads;
            assert!(case.loss_and_gradients() == alone, "{threads} threads");
        }
    }
}

#[test]
fn a_batch_leaves_no_trace_in_the_next() {
    let towers = TOWERS.replace("POOLING", "max").replace("SIMILARITY", "cosine");
    let towers = towers + "\nkind = \"in_batch\", input = \"alike\", item = \"b\"";
    for (lines, layout) in [(LARGE, pictures([3, 11, 13], 3)), (&towers, table(0, 2, 0))] {
        let (large, small) = (Case::new(lines, &layout, 9), Case::new(lines, &layout, 2));
        let network = &mut small.network();
        large.differentiate(network, &large.weights);
        assert!(small.differentiate(network, &small.weights) == small.loss_and_gradients());
    }
}
