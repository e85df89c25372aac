//! The back end against the CPU's layers, and against itself.
//!
//! All of these need CUDA, so `cargo test` skips them. `ci/gpu` runs them on a GPU, and
//! `ci/gpu-stand-in` all but `alexnet` on a stand-in for one.

mod alexnet;
mod kernels;
mod layers;
mod repeating;

use outrigger_pserver::{Buf, BufMut, Pool};

use super::Network;
use super::api::Context;
use crate::backend::{Backend, BackendInputs, GradientCallback};
use crate::cpu::tests::gradients::{INTERACTIONS, LARGE, TOWERS, VECTORS};
use crate::cpu::tests::{Case, pictures, table};
use crate::error::Result;
use crate::model::{BatchKeys, Form};
use crate::options::Gpus;

const IN_BATCH: &str = r#"kind = "in_batch", input = "alike", item = "b""#;

/// A loss and its gradients.
type LossAndGradients = (f64, Vec<Vec<f32>>);

/// A case's inputs, as a trainer holds them.
struct PooledCase<'a> {
    case: &'a Case,
    pool: Pool,
    numbers: Buf,
    weights: Vec<Buf>,
    keys: Vec<BatchKeys>,
}

impl<'a> PooledCase<'a> {
    fn new(case: &'a Case) -> Self {
        let pool = Pool::new();
        let weights = case.weights.iter().map(|values| pool.copy(values).unwrap()).collect();
        let numbers = pool.copy(&case.batch.numbers).unwrap();
        Self { case, pool, numbers, weights, keys: case.keys() }
    }

    fn inputs(&self) -> BackendInputs<'_> {
        let Case { batch, mode, .. } = self.case;
        BackendInputs {
            batch,
            pooled_numbers: &self.numbers,
            weights: &self.weights,
            keys: &self.keys,
            mode: *mode,
        }
    }

    fn buffers(&self) -> Vec<BufMut> {
        self.weights.iter().map(|values| self.pool.take(values.len()).unwrap()).collect()
    }

    /// Runs one step. The gradients start out as NaN, which shows any value that is left unwritten.
    fn try_loss_and_gradients(
        &self,
        network: &mut Network<'_>,
        on_gradient: &mut GradientCallback<'_>,
    ) -> Result<LossAndGradients> {
        let mut gradients = self.buffers();
        gradients.iter_mut().for_each(|buffer| buffer.as_mut_slice().fill(f32::NAN));
        let loss = network.gradients(self.inputs(), &mut gradients, on_gradient)?;
        Ok((loss, gradients.iter().map(|buffer| buffer.as_slice().to_vec()).collect()))
    }

    fn loss_and_gradients(&self, network: &mut Network<'_>) -> LossAndGradients {
        self.try_loss_and_gradients(network, &mut |_, _| Ok(())).unwrap()
    }

    /// Runs both passes again, on the weights and the batch that are on the GPU already. PyTorch is
    /// timed in the same way.
    fn loss_without_copies(&self, network: &mut Network<'_>) -> f64 {
        let loss = network.step(|network| {
            network.reset(self.inputs(), true)?;
            network.forward(self.inputs())?;
            network.backward(self.inputs(), |_, _| Ok(()))?;
            network.loss()
        });
        loss.unwrap()
    }
}

fn network<'a>(case: &'a Case, ids: &[u32], uses_tf32: bool) -> Network<'a> {
    Network::new(&case.graph, &Gpus { ids: ids.into(), uses_tf32 }).unwrap()
}

/// Three GPUs, of which two differ if the host has them.
fn three_gpus() -> [u32; 3] {
    [0, u32::from(Context::find(1).is_ok()), 0]
}

fn towers(pooling: &str, similarity: &str, loss: &str) -> String {
    format!("{}\n{loss}", TOWERS.replace("POOLING", pooling).replace("SIMILARITY", similarity))
}

/// Returns the norm of the difference, relative to the norm of `expected`. Values that have almost
/// cancelled out count as if they had the size `min_size`.
fn distance(found: &[f32], expected: &[f32], min_size: f64) -> f64 {
    assert_eq!(found.len(), expected.len());
    let differences: Vec<_> =
        found.iter().zip(expected).map(|(found, expected)| found - expected).collect();
    let squares = |values: &[f32]| crate::cpu::dot(values, values);
    let scale = squares(expected).max(min_size * min_size * expected.len().max(1) as f64);
    (squares(&differences) / scale).sqrt()
}

/// A node's values on all GPUs, in the CPU's layout.
fn values_of(network: &mut Network<'_>, rows: usize, node: usize, form: Form) -> Vec<f32> {
    let mut values = Vec::new();
    for replica in network.replicas.iter_mut().take(rows) {
        let download = &mut replica.output_download;
        download.download(&replica.device.compute, replica.nodes[node].values()).unwrap();
        values.extend_from_slice(download.downloaded::<f32>().unwrap());
    }
    let Form::Image(image) = form else { return values };
    let channels_first = |at: usize| at % image.channels * image.pixels() + at / image.channels;
    let images = values.chunks_exact(image.len());
    images.flat_map(|values| (0..image.len()).map(|at| values[channels_first(at)])).collect()
}

/// Compares every node's output, the loss and every gradient. Gives the largest distance.
fn compare(context: &str, case: &Case, ids: &[u32], uses_tf32: bool, tolerance: f64) -> f64 {
    let (network, mut worst) = (&mut network(case, ids, uses_tf32), 0.0f64);
    let mut check = |what: String, found: &[f32], expected: &[f32], min_size| {
        let distance = distance(found, expected, min_size);
        assert!(distance <= tolerance, "{context}, on {ids:?}: {what} is off by {distance:e}");
        worst = worst.max(distance);
    };
    let ((loss, gradients), (expected_loss, expected)) =
        (PooledCase::new(case).loss_and_gradients(network), case.loss_and_gradients());
    // A masked logit would drown the other logits.
    let clamped =
        |values: Vec<f32>| values.into_iter().map(|value| value.max(-1e3)).collect::<Vec<_>>();
    for (node, expected) in case.values().into_iter().enumerate() {
        let form = case.graph.nodes[node].form;
        let found = values_of(network, case.batch.rows(), node, form);
        assert!(!found.iter().any(|value| value.is_nan()), "{context}: node {node} has a NaN");
        check(format!("node {node}, {form},"), &clamped(found), &clamped(expected), 0.1);
    }
    check("the loss".to_owned(), &[loss as f32], &[expected_loss as f32], 0.1);
    let all = expected.concat();
    let typical = (crate::cpu::dot(&all, &all) / all.len() as f64).sqrt();
    for ((parameter, found), expected) in case.graph.parameters.iter().zip(gradients).zip(expected)
    {
        check(
            format!("the gradient of {}", parameter.table.name),
            &found,
            &expected,
            (typical / 4.0).max(1e-6),
        );
    }
    worst
}
