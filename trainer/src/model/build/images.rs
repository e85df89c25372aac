//! The layers that work on images.

use super::GraphBuilder;
use super::weights::WeightLayout;
use crate::error::{Result, quoted};
use crate::model::spec::{ConvSpec, Name};
use crate::model::{Conv, Form, Image, Lrn, MaxPool, Op, ParameterRole};

impl<'a> GraphBuilder<'a> {
    pub(super) fn conv(&mut self, spec: &'a ConvSpec) -> Result<usize> {
        let (size, stride, padding) = (spec.size.0, spec.stride.0, spec.padding.0);
        if padding >= size {
            let problem = format!("has a padding of {padding}; make it less than the size, {size}");
            return Err(self.refuse(&spec.name, problem));
        }
        let (input, from) =
            self.image(&spec.name, &spec.input, size.saturating_sub(2 * padding))?;
        let output_side = |side: usize| (side + 2 * padding - size) / stride + 1;
        let to = Image {
            channels: self.width(spec.channels),
            height: output_side(from.height),
            width: output_side(from.width),
        };
        let shape = vec![to.channels, from.channels, size, size];
        let weight_layout =
            WeightLayout { kind: "conv", role: ParameterRole::Filters, shape, declared_rows: None };
        let weights = self.weights(spec.weights(), weight_layout)?;
        let (weight, bias) = weights.weight.zip(weights.bias).expect("no image is empty");
        let conv = Conv {
            input,
            from,
            to,
            size,
            stride,
            padding,
            weight,
            bias,
            activation: spec.activation,
        };
        Ok(self.push(Op::Conv(conv), Form::Image(to)))
    }

    pub(super) fn max_pool(
        &mut self,
        layer: &Name,
        input: &Name,
        size: usize,
        stride: usize,
    ) -> Result<usize> {
        let (input, from) = self.image(layer, input, size)?;
        // Rounded up, as in Paddle, but every window starts inside the image.
        let output_side =
            |side: usize| ((side - size).div_ceil(stride) + 1).min(side.div_ceil(stride));
        let to = Image { height: output_side(from.height), width: output_side(from.width), ..from };
        Ok(self.push(Op::MaxPool(MaxPool { input, from, to, size, stride }), Form::Image(to)))
    }

    pub(super) fn lrn(
        &mut self,
        layer: &Name,
        input: &Name,
        size: usize,
        alpha: f32,
        beta: f32,
    ) -> Result<usize> {
        if size.is_multiple_of(2) {
            return Err(self.refuse(layer, format!("has a size of {size}; make it odd")));
        }
        let (input, image) = self.image(layer, input, 1)?;
        Ok(self.push(Op::Lrn(Lrn { input, image, size, alpha, beta }), Form::Image(image)))
    }

    /// Resolves an input that must be an image of at least `min_side` pixels each way.
    fn image(&mut self, layer: &Name, name: &Name, min_side: usize) -> Result<(usize, Image)> {
        let input = self.input(name)?;
        match self.form(input) {
            Form::Image(image) if image.height.min(image.width) >= min_side => Ok((input, image)),
            form @ Form::Image(_) => {
                let problem = format!(
                    "needs {min_side}×{min_side} pixels, but {} is {form}; \
                     make its size smaller, or `image` in [data] larger",
                    quoted(name.get_ref())
                );
                Err(self.refuse(layer, problem))
            }
            _ => Err(self.refuse_form(
                layer,
                "an image",
                name,
                input,
                "read \"image\" or a layer that gives one",
            )),
        }
    }
}
