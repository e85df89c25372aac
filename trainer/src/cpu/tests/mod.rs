//! The layers against values worked out by hand, and against finite differences.

mod by_hand;
pub(crate) mod gradients;

use std::path::Path;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::*;
use crate::data::{Group, Layout};
use crate::model::ModelFile;

pub(crate) const TRAINING: Mode = Mode::Training { seed: 1, rank: 0, step: 1 };
/// The number of rows in every table. A key is its own slot.
pub(crate) const KEYS: u64 = 7;

/// A graph with weights and a batch.
pub(crate) struct Case {
    pub graph: Graph,
    pub batch: Batch,
    pub weights: Vec<Vec<f32>>,
    pub mode: Mode,
    pub threads: usize,
}

/// Makes the layout of a table. Each field is also a group: `a`, `b` and so on.
pub(crate) fn table(numbers: usize, fields: usize, classes: usize) -> Layout {
    let group = |field| {
        (char::from(b'a' + field as u8).into(), Group { numbers: vec![], fields: vec![field] })
    };
    Layout { numbers, fields, classes, image: None, groups: (0..fields).map(group).collect() }
}

pub(crate) fn pictures(image @ [channels, height, width]: [usize; 3], classes: usize) -> Layout {
    Layout { numbers: channels * height * width, image: Some(image), classes, ..Layout::default() }
}

impl Case {
    /// Takes a layer's keys on each line, and the loss's on the last. The weights and the batch are
    /// random. Keys repeat, and a field has from zero to three keys.
    pub fn new(lines: &str, layout: &Layout, rows: usize) -> Self {
        let (layers, loss) = lines.rsplit_once('\n').unwrap();
        let declared = layers.replace("\"embedding\"", &format!("\"embedding\", rows = {KEYS}"));
        let layers: String = declared.lines().map(|layer| format!("{{ {layer} }},")).collect();
        let text = format!(
            "optimizer = {{ kind = 'sgd', rate = 1 }}\nlayer = [{layers}]\nloss = {{ {loss} }}"
        );
        Self::from_model_file(text, layout, rows)
    }

    pub fn from_model_file(text: String, layout: &Layout, rows: usize) -> Self {
        let graph =
            Graph::new(&ModelFile::parse(Path::new("model.toml"), text).unwrap(), layout).unwrap();
        let mut generator = ChaCha8Rng::seed_from_u64(1);
        let mut random = |count, bound: f32| -> Vec<f32> {
            (0..count)
                .map(|_| generator.next_u32() as i32 as f32 / i32::MAX as f32 * bound)
                .collect()
        };
        let mut keys = 0;
        let field_ends = (0..rows * layout.fields).map(|field| {
            keys += [3, 1, 2, 0, 2][field % 5];
            keys
        });
        let batch = Batch {
            field_ends: field_ends.collect(),
            labels: (0..rows).map(|row| (row % layout.classes.max(2)) as f32).collect(),
            sample_weights: (0..rows).map(|row| 0.5 + (row % 3) as f32 / 4.0).collect(),
            numbers: random(rows * layout.numbers, 1.0),
            keys: (0..keys as u64).map(|key| key * 3 % KEYS).collect(),
            weights: random(keys, 1.5),
            items: (0..rows as u64).map(|row| row % 4).collect(),
            item_counts: (0..rows).map(|row| 1.0 + (row % 4) as f32).collect(),
        };
        let weights = graph.parameters.iter().map(|parameter| match parameter.is_sparse() {
            true => random(KEYS as usize * parameter.len(), 1.0),
            false => random(
                parameter.len(),
                (3.0 * parameter.shape[0] as f32 / parameter.len() as f32).sqrt().min(0.8),
            ),
        });
        Self { weights: weights.collect(), graph, batch, mode: TRAINING, threads: 1 }
    }

    fn network(&self) -> Network<'_> {
        Network::new(&self.graph, self.threads.try_into().unwrap()).unwrap()
    }

    pub fn keys(&self) -> Vec<BatchKeys> {
        let mut keys = vec![BatchKeys::default(); self.graph.lookups.len()];
        for (lookup, keys) in self.graph.lookups.iter().zip(&mut keys) {
            lookup.gather(&self.batch, keys);
            keys.slots = keys.keys.iter().map(|&key| key as u32).collect();
        }
        keys
    }

    fn with_inputs<T>(&self, weights: &[Vec<f32>], run: impl FnOnce(Inputs<'_>) -> T) -> T {
        let keys = self.keys();
        let parameters: Vec<_> = weights.iter().map(Vec::as_slice).collect();
        run(Inputs { batch: &self.batch, parameters: &parameters, keys: &keys, mode: self.mode })
    }

    fn output(&self) -> Vec<f32> {
        self.with_inputs(&self.weights, |inputs| self.network().forward(inputs).unwrap().to_vec())
    }

    /// The values of every node.
    pub fn values(&self) -> Vec<Vec<f32>> {
        let mut network = self.network();
        self.with_inputs(&self.weights, |inputs| network.forward(inputs).map(drop).unwrap());
        network.outputs.iter().map(|values| values.to_vec()).collect()
    }

    /// The values of the last node that `is_wanted`.
    fn values_of(&self, is_wanted: fn(&Op) -> bool) -> Vec<f32> {
        let node = self.graph.nodes.iter().rposition(|node| is_wanted(&node.op)).unwrap();
        self.values().swap_remove(node)
    }

    /// Returns the loss and the gradients. The gradients start out as NaN, which shows any value
    /// that is left unwritten.
    fn differentiate(
        &self,
        network: &mut Network<'_>,
        weights: &[Vec<f32>],
    ) -> (f64, Vec<Vec<f32>>) {
        let mut gradients: Vec<_> =
            weights.iter().map(|values| vec![f32::NAN; values.len()]).collect();
        let mut sums: Vec<_> =
            gradients.iter_mut().map(|values| Accumulator::uninitialized(values)).collect();
        (
            self.with_inputs(weights, |inputs| network.differentiate(inputs, &mut sums).unwrap()),
            gradients,
        )
    }

    pub fn loss_and_gradients(&self) -> (f64, Vec<Vec<f32>>) {
        self.differentiate(&mut self.network(), &self.weights)
    }
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "value {index} is {found}, not {expected}");
    }
}
