//! Elementwise functions. Each derivative is written in terms of the output, so they work in place.

use crate::model::Activation;

impl Activation {
    pub(super) fn forward(self, values: &mut [f32]) {
        match self {
            Self::Linear => {}
            // Not `max`, which would hide a NaN from the check on the gradient.
            Self::Relu => map(values, |x| if x < 0.0 { 0.0 } else { x }),
            Self::Tanh => map(values, libm::tanhf),
            Self::Sigmoid => map(values, |x| 1.0 / (1.0 + libm::expf(-x))),
        }
    }

    /// Turns the gradient of the output into that of the input.
    pub(super) fn backward(self, output: &[f32], gradient: &mut [f32]) {
        match self {
            Self::Linear => {}
            Self::Relu => scale(gradient, output, |y| f32::from(y > 0.0)),
            Self::Tanh => scale(gradient, output, |y| 1.0 - y * y),
            Self::Sigmoid => scale(gradient, output, |y| y * (1.0 - y)),
        }
    }
}

fn map(values: &mut [f32], function: impl Fn(f32) -> f32) {
    values.iter_mut().for_each(|value| *value = function(*value));
}

fn scale(gradient: &mut [f32], output: &[f32], slope: impl Fn(f32) -> f32) {
    gradient.iter_mut().zip(output).for_each(|(gradient, &y)| *gradient *= slope(y));
}
