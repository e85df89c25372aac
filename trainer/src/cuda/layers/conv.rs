//! Two-dimensional convolution. The algorithm is chosen from the shapes, and never by timing.

use std::collections::btree_map::{BTreeMap, Entry};

use super::bias::Bias;
use super::{Device, Layer, LayerContext, Span};
use crate::cuda::api::{ConvAlgorithm, Convolution};
use crate::error::Result;
use crate::model::Conv;

/// With fewer channels, the transforms cost more than they save.
const MIN_CHANNELS_TO_TRANSFORM: usize = 32;

/// A convolution node, which cuDNN computes.
pub(super) struct ConvLayer {
    conv: Conv,
    algorithm: ConvAlgorithm,
    /// The descriptors for each batch size. A job has only a few: whole batches, and the last batch
    /// of each data set.
    descriptors: BTreeMap<usize, Convolution>,
    bias: Bias,
}

impl ConvLayer {
    pub fn new(conv: Conv, device: &Device) -> Self {
        let has_many_channels =
            conv.from.channels.min(conv.to.channels) >= MIN_CHANNELS_TO_TRANSFORM;
        // On tensor cores the plain product is as fast as a transform.
        let algorithm = match (!device.uses_tf32 && has_many_channels, conv.stride, conv.size) {
            (true, 1, 3) => ConvAlgorithm::Winograd,
            (true, 1, 5..) => ConvAlgorithm::Fft,
            _ => ConvAlgorithm::ImplicitGemm,
        };
        let bias = Bias::new(conv.bias, conv.to.pixels(), conv.activation, device.context);
        Self { conv, algorithm, descriptors: BTreeMap::new(), bias }
    }

    fn convolution(&mut self, ctx: &LayerContext<'_>) -> Result<&mut Convolution> {
        Ok(match self.descriptors.entry(ctx.rows()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let name = &ctx.graph.parameters[self.conv.weight].table.name;
                entry.insert(ctx.device.dnn().describe(
                    name,
                    &self.conv,
                    ctx.rows(),
                    self.algorithm,
                )?)
            }
        })
    }
}

impl Layer for ConvLayer {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (input, filters) =
            (ctx.values(self.conv.input), ctx.parameters[self.conv.weight].values());
        ctx.device.dnn().forward(self.convolution(ctx)?, ctx.output(), input, filters)?;
        self.bias.forward(ctx)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.bias.backward(ctx, gradient)?;
        let (input, filters) = (&ctx.nodes[self.conv.input], &ctx.parameters[self.conv.weight]);
        let (dnn, convolution) = (ctx.device.dnn(), self.convolution(ctx)?);
        filters
            .add_gradient(|sum| dnn.filter_gradient(convolution, sum, gradient, input.values()))?;
        input.add_gradient(|sum| dnn.input_gradient(convolution, sum, gradient, filters.values()))
    }
}
