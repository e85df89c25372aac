//! Two-dimensional convolution, by whichever method suits the shapes.

mod patches;
mod transform;
mod winograd;

use self::patches::Patches;
use self::winograd::Winograd;
use super::buffer::{Buffer, Sum};
use super::crew::Crew;
use super::{Backflow, Layer, Pass};
use crate::backend::Mode;
use crate::error::{Error, Result};
use crate::model::Conv;

/// Of moving one weight to its place.
const MOVE_COST: usize = 64;
/// So many channels are moved together, so that whole cache lines are read and written.
const BAND: usize = 16;

pub(super) fn layer(conv: Conv) -> Box<dyn Layer> {
    fn by(conv: Conv, method: impl Method + 'static) -> Box<dyn Layer> {
        Box::new(ConvLayer { conv, method, taps: Buffer::default(), tap_sums: Buffer::default() })
    }
    match (winograd::suits(&conv), conv.size) {
        (true, 3) => by(conv, Winograd::<3, 6>::new(conv)),
        (true, 5) => by(conv, Winograd::<5, 8>::new(conv)),
        _ => by(conv, Patches::new(conv)),
    }
}

/// Its `taps` are the weights as `[row][column][input channel][filter]`.
trait Method {
    /// Sets aside all that `forward` takes for so many images, and `backward` if it `learns`.
    fn reserve(&mut self, crew: &Crew, images: usize, learns: bool) -> Result<()>;

    /// With the bias and the activation.
    fn forward(
        &mut self,
        crew: &Crew,
        input: &[f32],
        taps: &[f32],
        bias: &[f32],
        output: &mut [f32],
    );

    fn backward(&mut self, crew: &Crew, input: &[f32], taps: &[f32], gradients: Gradients<'_, '_>);
}

fn reserve(buffer: &mut Buffer, len: usize) -> Result<()> {
    buffer.reserve(len).map_err(|_| Error::ConvolutionTooLarge { values: len as u64 })
}

struct Gradients<'a, 'b> {
    output: &'a [f32],
    /// From after the activation.
    of_output: &'a mut [f32],
    of_input: &'a mut Sum<'b>,
    /// To be overwritten.
    of_taps: &'a mut [f32],
    /// To be added to.
    of_bias: &'a mut [f32],
}

struct ConvLayer<M> {
    conv: Conv,
    method: M,
    taps: Buffer,
    tap_sums: Buffer,
}

impl<M: Method> Layer for ConvLayer<M> {
    fn reserve(&mut self, pass: &Pass<'_>) -> Result<()> {
        let learns = matches!(pass.inputs.mode, Mode::Training { .. });
        let taps = pass.parameter(self.conv.weight).len();
        reserve(&mut self.taps, taps)?;
        reserve(&mut self.tap_sums, if learns { taps } else { 0 })?;
        self.method.reserve(pass.crew, pass.rows(), learns)
    }

    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        let Conv { input, from, to, size, weight, bias, .. } = self.conv;
        let (weight, places) = (pass.parameter(weight), size * size);
        let planes = self.taps.take(weight.len()).chunks_exact_mut(from.channels * to.channels);
        pass.crew.each(weight.len() * MOVE_COST, planes.enumerate(), |(place, plane), _| {
            for (band, first) in
                weight.chunks(BAND * from.channels * places).zip((0..).step_by(BAND))
            {
                for (channel, taps) in plane.chunks_exact_mut(to.channels).enumerate() {
                    for (tap, filter) in
                        taps[first..].iter_mut().zip(band.chunks_exact(from.channels * places))
                    {
                        *tap = filter[channel * places + place];
                    }
                }
            }
        });
        self.method.forward(
            pass.crew,
            &pass.earlier[input],
            &self.taps,
            pass.parameter(bias),
            output,
        );
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let Conv { input, from, to, size, weight, bias, .. } = self.conv;
        let gradients = Gradients {
            output: flow.output,
            of_output: flow.gradient,
            of_input: &mut flow.earlier[input],
            of_taps: self.tap_sums.take(self.taps.len()),
            of_bias: flow.parameters[bias].values(),
        };
        self.method.backward(pass.crew, &pass.earlier[input], &self.taps, gradients);

        let (tap_sums, places) = (&*self.tap_sums, size * size);
        let bands = (0..to.channels)
            .step_by(BAND)
            .zip(flow.parameters[weight].chunks(BAND * from.channels * places));
        pass.crew.each(tap_sums.len() * MOVE_COST, bands, |(first, mut band), _| {
            let band = band.values();
            for (place, plane) in tap_sums.chunks_exact(from.channels * to.channels).enumerate() {
                for (channel, taps) in plane.chunks_exact(to.channels).enumerate() {
                    for (tap, filter) in
                        taps[first..].iter().zip(band.chunks_exact_mut(from.channels * places))
                    {
                        filter[channel * places + place] += tap;
                    }
                }
            }
        });
    }
}
