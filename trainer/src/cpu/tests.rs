use std::path::Path;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::*;
use crate::data::Layout;
use crate::model::{Loss, ModelFile};

const ROWS: usize = 5;
const KEYS: u32 = 7;
const LAYOUTS: [Layout; 4] = [
    Layout {
        numbers: 3,
        fields: 2,
        image: None,
        classes: 0,
        groups: std::collections::BTreeMap::new(),
    },
    Layout {
        numbers: 3,
        fields: 0,
        image: None,
        classes: 0,
        groups: std::collections::BTreeMap::new(),
    },
    Layout {
        numbers: 0,
        fields: 2,
        image: None,
        classes: 0,
        groups: std::collections::BTreeMap::new(),
    },
    Layout {
        numbers: 0,
        fields: 1,
        image: None,
        classes: 0,
        groups: std::collections::BTreeMap::new(),
    },
];

/// Every kind of layer, and a layer that feeds two others.
const EVERY_LAYER: &str = r#"
optimizer = { kind = "sgd", rate = 1 }
loss = { kind = "cross_entropy", input = "score" }
layer = [
    { name = "apart", kind = "embedding", input = "categories", width = 2 },
    { name = "pooled", kind = "embedding", input = "categories", width = 3, pooling = "sum" },
    { name = "scaled", kind = "dense", input = "numbers", width = 3, activation = "ACTIVATION" },
    { name = "added", kind = "sum", inputs = ["pooled", "scaled", "pooled"] },
    { name = "all", kind = "concat", inputs = ["numbers", "apart", "added", "scaled"] },
    { name = "hidden", kind = "dense", input = "all", width = 4, activation = "ACTIVATION" },
    { name = "score", kind = "dense", input = "hidden", width = "logits" },
]
"#;

/// A graph with random weights and a random batch, in which keys repeat.
struct Case {
    graph: Graph,
    batch: Batch,
    slots: Vec<u32>,
    weights: Vec<Vec<f32>>,
}

impl Case {
    fn new(activation: &str, layout: Layout, classes: usize) -> Self {
        let file = ModelFile::parse(
            Path::new("model.toml"),
            EVERY_LAYER.replace("ACTIVATION", activation),
        );
        let graph = Graph::new(&file.unwrap(), layout.clone(), classes).unwrap();
        let mut generator = ChaCha8Rng::seed_from_u64(1);
        let mut random = |count| -> Vec<f32> {
            (0..count).map(|_| generator.next_u32() as f32 / u32::MAX as f32 * 1.6 - 0.8).collect()
        };

        let field_ends: Vec<usize> = match layout.fields == 1 {
            true => vec![3, 3, 4, 8, 10],
            false => (1..=ROWS * layout.fields).collect(),
        };
        let keys = field_ends.last().copied().unwrap_or(0);
        let batch = Batch {
            labels: (0..ROWS).map(|row| (row % classes) as f32).collect(),
            numbers: random(ROWS * layout.numbers),
            keys: vec![0; keys],
            weights: random(keys),
            field_ends,
            ..Batch::default()
        };
        let rows = |sparse| if sparse { KEYS as usize } else { 1 };
        let weights = graph
            .parameters
            .iter()
            .map(|parameter| random(rows(parameter.is_sparse()) * parameter.len()));
        Self {
            weights: weights.collect(),
            slots: (0..keys as u32).map(|key| key * 3 % KEYS).collect(),
            graph,
            batch,
        }
    }

    fn differentiate(
        &self,
        network: &mut Network<'_>,
        weights: &[Vec<f32>],
    ) -> (f64, Vec<Vec<f32>>) {
        let parameters: Vec<&[f32]> = weights.iter().map(Vec::as_slice).collect();
        let mut gradients: Vec<Vec<f32>> =
            weights.iter().map(|values| vec![0.0; values.len()]).collect();
        let mut views: Vec<&mut [f32]> = gradients.iter_mut().map(Vec::as_mut_slice).collect();
        let inputs = Inputs { batch: &self.batch, parameters: &parameters, slots: &self.slots };
        (network.differentiate(inputs, &mut views), gradients)
    }

    fn check_gradients(&self, context: &str) {
        const NUDGE: f32 = 1e-3;
        let mut network = Network::new(&self.graph);
        let (_, gradients) = self.differentiate(&mut network, &self.weights);
        for (table, gradient) in gradients.iter().enumerate() {
            let name = &self.graph.parameters[table].table.name;
            assert!(
                gradient.iter().any(|slope| slope.abs() > 2e-3),
                "{context}: {name} is too flat to check"
            );
            for (index, &slope) in gradient.iter().enumerate() {
                let mut loss_at = |nudge| {
                    let mut weights = self.weights.clone();
                    weights[table][index] += nudge;
                    self.differentiate(&mut network, &weights).0
                };
                let estimate = (loss_at(NUDGE) - loss_at(-NUDGE)) as f32 / (2.0 * NUDGE);
                assert!(
                    (estimate - slope).abs() < 5e-4,
                    "{context}: {name}[{index}] is {slope}, not {estimate}"
                );
            }
        }
    }
}

#[test]
fn gradients_match_finite_differences() {
    for activation in ["linear", "relu", "tanh", "sigmoid"] {
        for layout in LAYOUTS {
            for classes in [2, 3] {
                let context = format!("{activation}, {layout:?}, {classes} classes");
                Case::new(activation, layout.clone(), classes).check_gradients(&context);
            }
        }
    }
}

#[test]
fn logits_match_a_calculation_by_hand() {
    let model = r#"
        optimizer = { kind = "sgd", rate = 1 }
        loss = { kind = "cross_entropy", input = "score" }
        layer = [
            { name = "vectors", kind = "embedding", input = "categories", width = 1 },
            { name = "all", kind = "concat", inputs = ["numbers", "vectors"] },
            { name = "score", kind = "dense", input = "all", width = 2, activation = "relu" },
        ]"#;
    let file = ModelFile::parse(Path::new("model.toml"), model.to_owned()).unwrap();
    let graph = Graph::new(
        &file,
        Layout {
            numbers: 1,
            fields: 1,
            image: None,
            classes: 0,
            groups: std::collections::BTreeMap::new(),
        },
        2,
    )
    .unwrap();
    let batch = Batch {
        labels: vec![0.0, 1.0],
        sample_weights: vec![],
        items: vec![],
        item_counts: vec![],
        numbers: vec![1.0, -2.0],
        keys: vec![0; 3],
        weights: vec![1.0, 0.5, 2.0],
        field_ends: vec![2, 3],
    };
    // The rows of `all` are (1, 20 + 5) and (-2, 20).
    let parameters: [&[f32]; 3] = [&[10.0, 20.0], &[1.0, 2.0, 30.0, 1.0], &[0.5, 0.25]];
    let inputs = Inputs { batch: &batch, parameters: &parameters, slots: &[1, 0, 0] };
    assert_eq!(Network::new(&graph).forward(inputs), [51.5, 55.25, 38.5, 0.0]);
}

#[test]
fn extreme_logits_give_a_finite_loss_and_gradient() {
    let mut gradient = [0.0; 2];
    assert_eq!(Loss::Logistic.differentiate(&[-1000.0], 1, &mut gradient[..1]), 1000.0);
    assert_eq!(gradient[0], -1.0);
    assert_eq!(Loss::Softmax.differentiate(&[1000.0, -1000.0], 1, &mut gradient), 2000.0);
    assert_eq!(gradient, [1.0, -1.0]);
}
