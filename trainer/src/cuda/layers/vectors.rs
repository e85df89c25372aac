//! The layers that only pick, join, add, bend or drop values.

use super::{Device, Layer, Mirror, Pass, Span};
use crate::backend::Mask;
use crate::cuda::api::Sum;
use crate::error::Result;
use crate::model::{Activation, Dropout, Form};

/// These columns of the batch's numbers.
pub(super) struct Numbers(Mirror<u32>);

impl Numbers {
    pub fn new(columns: &[usize], device: &Device) -> Result<Self> {
        let mut mirror = Mirror::new(device.context)?;
        mirror.set(device, &columns.iter().map(|&column| column as u32).collect::<Vec<_>>())?;
        Ok(Self(mirror))
    }
}

impl Layer for Numbers {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let (output, columns, all) =
            (pass.output(), self.0.span(), pass.numbers.len() / pass.rows());
        pass.kernels().pick_columns(output.len(), output, pass.numbers, all, columns, columns.len())
    }

    fn backward(&mut self, _: &Pass<'_>, _: Span<'_, f32>) -> Result<()> {
        Ok(())
    }
}

/// Sets the rows of these nodes side by side.
pub(super) struct Concat<'a>(pub &'a [usize]);

impl Concat<'_> {
    /// Each input, with its first column in the output and its width.
    fn parts(&self, pass: &Pass<'_>) -> impl Iterator<Item = (usize, usize, usize)> {
        self.0.iter().scan(0, |end, &node| {
            let width = pass.width(node);
            *end += width;
            Some((node, *end - width, width))
        })
    }
}

impl Layer for Concat<'_> {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let (output, whole) = (pass.output().overwritten(), pass.width(pass.node));
        self.parts(pass).try_for_each(|(node, column, width)| {
            let part = pass.values(node);
            pass.kernels().copy_columns(part.len(), output, whole, column, part, width, 0, width)
        })
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (kernels, whole) = (pass.kernels(), pass.width(pass.node));
        self.parts(pass).try_for_each(|(node, column, width)| {
            pass.nodes[node].learn(|sum| {
                kernels.copy_columns(sum.span.len(), sum, width, 0, gradient, whole, column, width)
            })
        })
    }
}

/// Adds these nodes, which have as many values as it has, each times its factor.
pub(super) struct Terms(pub Vec<(usize, f32)>);

impl Layer for Terms {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let span = pass.output();
        if self.0.is_empty() {
            return pass.device.compute.zero(span);
        }
        self.0.iter().enumerate().try_for_each(|(index, &(node, factor))| {
            pass.kernels().scale(
                span.len(),
                Sum { span, adds: index > 0 },
                pass.values(node),
                factor,
            )
        })
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.0.iter().try_for_each(|&(node, factor)| {
            pass.nodes[node]
                .learn(|sum| pass.kernels().scale(gradient.len(), sum, gradient, factor))
        })
    }
}

/// An activation as a layer of its own.
pub(super) struct Activate {
    pub input: usize,
    pub function: Activation,
}

impl Layer for Activate {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let (output, input, no_bias) = (pass.output(), pass.values(self.input), Span::default());
        pass.kernels().activate(output.len(), output, input, no_bias, 1, 1, self.function)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        pass.nodes[self.input].learn(|sum| {
            pass.kernels().activate_back(
                gradient.len(),
                sum,
                gradient,
                pass.output(),
                self.function,
            )
        })
    }
}

fn drop_out(
    dropout: &Dropout,
    pass: &Pass<'_>,
    target: Sum<'_>,
    source: Span<'_, f32>,
) -> Result<()> {
    let Mask { key, threshold, kept } = dropout.mask(pass.work.mode, pass.node);
    let form = pass.graph.nodes[pass.node].form;
    let vectors_before = match form {
        Form::Sequence { fields, .. } => {
            let bounds = super::bounds(pass.graph, pass.work, fields, &(0..pass.share.start));
            bounds[bounds.len() - 1] - bounds[0]
        }
        _ => pass.share.start,
    };
    let first = (vectors_before * form.width()) as u32;
    let pixels = if let Form::Image(image) = form { image.pixels() } else { 1 };
    let (low, high, channels) = (key as u32, (key >> 32) as u32, form.width() / pixels);
    pass.kernels().dropout(
        source.len(),
        target,
        source,
        low,
        high,
        threshold,
        kept,
        first,
        channels,
        pixels,
    )
}

impl Layer for Dropout {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        drop_out(self, pass, pass.output().overwritten(), pass.values(self.input))
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        pass.nodes[self.input].learn(|sum| drop_out(self, pass, sum, gradient))
    }
}
