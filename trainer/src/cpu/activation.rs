//! Elementwise functions. Each derivative is written in terms of the output, so they work in place.

use super::matrix::add;
use super::thread_pool::{ThreadPool, with_widest_simd};
use super::{BackwardContext, Layer, LayerContext};
use crate::model::Activation;

/// The number of values in one task of the thread pool.
const TASK_LEN: usize = 1 << 13;

/// An activation as a layer of its own.
pub(super) struct ActivationLayer {
    pub input: usize,
    pub function: Activation,
}

impl Layer for ActivationLayer {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        output.copy_from_slice(&ctx.node_outputs[self.input]);
        self.function.forward_parallel(ctx.threads, output);
    }

    fn backward(&mut self, _: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        self.function.backward(back.output, back.gradient);
        add(back.node_gradients[self.input].values(), back.gradient);
    }
}

impl Activation {
    pub(super) fn forward(self, values: &mut [f32]) {
        match self {
            Self::Linear => {}
            // Not `max`, which would hide a NaN from the check on the gradient.
            Self::Relu => map_in_place(values, |x| if x < 0.0 { 0.0 } else { x }),
            Self::Tanh => map_in_place(values, libm::tanhf),
            Self::Sigmoid => map_in_place(values, |x| 1.0 / (1.0 + libm::expf(-x))),
        }
    }

    /// Like [`Self::forward`], with the work shared among the threads.
    pub(super) fn forward_parallel(self, threads: &ThreadPool, values: &mut [f32]) {
        let cost_per_value = match self {
            Self::Linear => return,
            Self::Relu => 16,
            Self::Tanh | Self::Sigmoid => 1024,
        };
        threads.run_tasks(
            values.len() * cost_per_value,
            values.chunks_mut(TASK_LEN),
            |values, _| self.forward(values),
        );
    }

    /// Turns the gradient of the output into the gradient of the input, in place.
    pub(super) fn backward(self, output: &[f32], gradient: &mut [f32]) {
        match self {
            Self::Linear => {}
            Self::Relu => multiply_by_slope(gradient, output, |y| f32::from(y > 0.0)),
            Self::Tanh => multiply_by_slope(gradient, output, |y| 1.0 - y * y),
            Self::Sigmoid => multiply_by_slope(gradient, output, |y| y * (1.0 - y)),
        }
    }
}

fn map_in_place(values: &mut [f32], function: impl Fn(f32) -> f32) {
    with_widest_simd(
        #[inline(always)]
        || values.iter_mut().for_each(|value| *value = function(*value)),
    );
}

fn multiply_by_slope(gradient: &mut [f32], output: &[f32], slope: impl Fn(f32) -> f32) {
    with_widest_simd(
        #[inline(always)]
        || gradient.iter_mut().zip(output).for_each(|(gradient, &y)| *gradient *= slope(y)),
    );
}
