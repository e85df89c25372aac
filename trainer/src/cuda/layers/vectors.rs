//! The layers that only select, concatenate, add, multiply, activate or drop values.

use super::{Device, Layer, LayerContext, Span, UploadBuffer};
use crate::backend::DropoutMask;
use crate::cuda::api::OutputSpan;
use crate::error::Result;
use crate::model::{Activation, Dropout, Form};

/// Selects these columns of the batch's numbers.
pub(super) struct Numbers(UploadBuffer<u32>);

impl Numbers {
    pub fn new(columns: &[usize], device: &Device) -> Result<Self> {
        let mut uploaded = UploadBuffer::new(device.context)?;
        uploaded.set(device, &columns.iter().map(|&column| column as u32).collect::<Vec<_>>())?;
        Ok(Self(uploaded))
    }
}

impl Layer for Numbers {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (output, columns, batch_width) =
            (ctx.output(), self.0.span(), ctx.numbers.len() / ctx.rows());
        ctx.kernels().pick_columns(
            output.len(),
            output,
            ctx.numbers,
            batch_width,
            columns,
            columns.len(),
        )
    }

    fn backward(&mut self, _: &LayerContext<'_>, _: Span<'_, f32>) -> Result<()> {
        Ok(())
    }
}

/// Concatenates the rows of these nodes.
pub(super) struct Concat<'a>(pub &'a [usize]);

impl Concat<'_> {
    /// Yields each input node, with its first column in the output and its width.
    fn parts(&self, ctx: &LayerContext<'_>) -> impl Iterator<Item = (usize, usize, usize)> {
        self.0.iter().scan(0, |end, &node| {
            let width = ctx.width(node);
            *end += width;
            Some((node, *end - width, width))
        })
    }
}

impl Layer for Concat<'_> {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (output, output_width) = (ctx.output().overwritten(), ctx.width(ctx.node));
        self.parts(ctx).try_for_each(|(node, column, width)| {
            let part = ctx.values(node);
            ctx.kernels().copy_columns(
                part.len(),
                output,
                output_width,
                column,
                part,
                width,
                0,
                width,
            )
        })
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (kernels, output_width) = (ctx.kernels(), ctx.width(ctx.node));
        self.parts(ctx).try_for_each(|(node, column, width)| {
            ctx.nodes[node].add_gradient(|sum| {
                kernels.copy_columns(
                    sum.span.len(),
                    sum,
                    width,
                    0,
                    gradient,
                    output_width,
                    column,
                    width,
                )
            })
        })
    }
}

/// Adds up these nodes, each multiplied by its factor. Each has as many values as the output.
pub(super) struct WeightedSum(pub Vec<(usize, f32)>);

impl Layer for WeightedSum {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let span = ctx.output();
        if self.0.is_empty() {
            return ctx.device.compute.zero(span);
        }
        self.0.iter().enumerate().try_for_each(|(index, &(node, factor))| {
            ctx.kernels().scale(
                span.len(),
                OutputSpan { span, adds: index > 0 },
                ctx.values(node),
                factor,
            )
        })
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.0.iter().try_for_each(|&(node, factor)| {
            ctx.nodes[node]
                .add_gradient(|sum| ctx.kernels().scale(gradient.len(), sum, gradient, factor))
        })
    }
}

/// Multiplies two nodes of the same shape, value by value.
pub(super) struct Product(pub [usize; 2]);

impl Layer for Product {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let [left, right] = self.0.map(|node| ctx.values(node));
        ctx.kernels().multiply(left.len(), ctx.output().overwritten(), left, right)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let [left, right] = self.0;
        [(left, right), (right, left)].into_iter().try_for_each(|(node, other)| {
            ctx.nodes[node].add_gradient(|sum| {
                ctx.kernels().multiply(gradient.len(), sum, gradient, ctx.values(other))
            })
        })
    }
}

/// An activation as a layer of its own.
pub(super) struct ActivationLayer {
    pub input: usize,
    pub function: Activation,
}

impl Layer for ActivationLayer {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (output, input, no_bias) = (ctx.output(), ctx.values(self.input), Span::default());
        ctx.kernels().activate(output.len(), output, input, no_bias, 1, 1, self.function)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        ctx.nodes[self.input].add_gradient(|sum| {
            ctx.kernels().activate_back(gradient.len(), sum, gradient, ctx.output(), self.function)
        })
    }
}

fn apply_dropout(
    dropout: &Dropout,
    ctx: &LayerContext<'_>,
    target: OutputSpan<'_>,
    source: Span<'_, f32>,
) -> Result<()> {
    let DropoutMask { key, threshold, keep_scale } = dropout.mask(ctx.inputs.mode, ctx.node);
    let form = ctx.graph.nodes[ctx.node].form;
    // The mask numbers values through the whole batch, so count those of the earlier GPUs.
    let vectors_before = match form {
        Form::Sequence { fields, .. } => {
            let bounds = super::bounds(ctx.graph, ctx.inputs, fields, &(0..ctx.share.start));
            bounds[bounds.len() - 1] - bounds[0]
        }
        _ => ctx.share.start,
    };
    let first = (vectors_before * form.width()) as u32;
    let pixels = if let Form::Image(image) = form { image.pixels() } else { 1 };
    let (key_low, key_high, channels) = (key as u32, (key >> 32) as u32, form.width() / pixels);
    ctx.kernels().dropout(
        source.len(),
        target,
        source,
        key_low,
        key_high,
        threshold,
        keep_scale,
        first,
        channels,
        pixels,
    )
}

impl Layer for Dropout {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        apply_dropout(self, ctx, ctx.output().overwritten(), ctx.values(self.input))
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        ctx.nodes[self.input].add_gradient(|sum| apply_dropout(self, ctx, sum, gradient))
    }
}
