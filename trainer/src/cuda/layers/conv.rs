//! Two-dimensional convolution, by a method that its shapes alone decide.

use std::collections::btree_map::{BTreeMap, Entry};

use super::bias::Bias;
use super::{Device, Layer, Pass, Span};
use crate::cuda::api::{Convolution, Method};
use crate::error::Result;
use crate::model::Conv;

/// With fewer, the transforms cost more than they save.
const LEAST_CHANNELS_TO_TRANSFORM: usize = 32;

pub(super) struct ConvLayer {
    conv: Conv,
    method: Method,
    /// A job has a few: whole batches, and the last of each set of data.
    by_rows: BTreeMap<usize, Convolution>,
    bias: Bias,
}

impl ConvLayer {
    pub fn new(conv: Conv, device: &Device) -> Self {
        let is_wide = conv.from.channels.min(conv.to.channels) >= LEAST_CHANNELS_TO_TRANSFORM;
        // On tensor cores the plain product is as fast as a transform.
        let method = match (!device.uses_tf32 && is_wide, conv.stride, conv.size) {
            (true, 1, 3) => Method::Winograd,
            (true, 1, 5..) => Method::Fourier,
            _ => Method::Product,
        };
        let bias = Bias::new(conv.bias, conv.to.pixels(), conv.activation, device.context);
        Self { conv, method, by_rows: BTreeMap::new(), bias }
    }

    fn convolution(&mut self, pass: &Pass<'_>) -> Result<&mut Convolution> {
        Ok(match self.by_rows.entry(pass.rows()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(pass.device.dnn().describe(&self.conv, pass.rows(), self.method)?)
            }
        })
    }
}

impl Layer for ConvLayer {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let (input, filters) =
            (pass.values(self.conv.input), pass.parameters[self.conv.weight].values());
        pass.device.dnn().forward(self.convolution(pass)?, pass.output(), input, filters)?;
        self.bias.forward(pass)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.bias.backward(pass, gradient)?;
        let (input, filters) = (&pass.nodes[self.conv.input], &pass.parameters[self.conv.weight]);
        let (dnn, convolution) = (pass.device.dnn(), self.convolution(pass)?);
        filters.learn(|sum| dnn.back_to_filters(convolution, sum, gradient, input.values()))?;
        input.learn(|sum| dnn.back_to_input(convolution, sum, gradient, filters.values()))
    }
}
