//! Two-dimensional convolution, by whichever method suits the shapes.

mod patches;
mod transform;
mod winograd;

use self::patches::Patches;
use self::winograd::Winograd;
use super::accumulator::Accumulator;
use super::buffer::Buffer;
use super::thread_pool::ThreadPool;
use super::{BackwardContext, Layer, LayerContext};
use crate::backend::Mode;
use crate::error::{Error, Result};
use crate::model::Conv;

/// The cost of moving one weight between the parameter's layout and the taps' layout, in the units
/// of [`ThreadPool::run_tasks`].
const MOVE_COST: usize = 64;
/// The number of filters that are reordered together, so that whole cache lines are read and
/// written.
const BAND_FILTERS: usize = 16;

/// Makes the layer for `conv`: Winograd's method where it is faster, and im2col otherwise.
pub(super) fn layer(conv: Conv) -> Box<dyn Layer> {
    fn with_algorithm(conv: Conv, algorithm: impl ConvAlgorithm + 'static) -> Box<dyn Layer> {
        Box::new(ConvLayer {
            conv,
            algorithm,
            taps: Buffer::default(),
            tap_gradient: Buffer::default(),
        })
    }
    match (winograd::is_suitable(&conv), conv.size) {
        (true, 3) => with_algorithm(conv, Winograd::<3, 6>::new(conv)),
        (true, 5) => with_algorithm(conv, Winograd::<5, 8>::new(conv)),
        _ => with_algorithm(conv, Patches::new(conv)),
    }
}

/// One way to compute a convolution. `taps` are the weights, reordered as `[row][column][input
/// channel][filter]`.
trait ConvAlgorithm {
    /// Reserves the memory that `forward` needs for this many images, and that of `backward` if
    /// `needs_gradient` is set.
    fn reserve(&mut self, threads: &ThreadPool, images: usize, needs_gradient: bool) -> Result<()>;

    /// Computes the convolution, adds the bias and applies the activation.
    fn forward(
        &mut self,
        threads: &ThreadPool,
        input: &[f32],
        taps: &[f32],
        bias: &[f32],
        output: &mut [f32],
    );

    /// Computes the gradients of the input, the taps and the bias.
    fn backward(
        &mut self,
        threads: &ThreadPool,
        input: &[f32],
        taps: &[f32],
        gradients: ConvGradients<'_, '_>,
    );
}

fn reserve(buffer: &mut Buffer, len: usize) -> Result<()> {
    buffer.reserve(len).map_err(|_| Error::ConvolutionTooLarge { values: len as u64 })
}

/// The gradients that a convolution's backward pass reads and writes.
struct ConvGradients<'a, 'b> {
    output: &'a [f32],
    /// The gradient of the output, after the activation.
    output_gradient: &'a mut [f32],
    input_gradient: &'a mut Accumulator<'b>,
    /// The backward pass overwrites this gradient.
    tap_gradient: &'a mut [f32],
    /// The backward pass adds to this gradient.
    bias_gradient: &'a mut [f32],
}

/// A convolution node. It reorders the weights into taps, and leaves the arithmetic to its
/// algorithm.
struct ConvLayer<M> {
    conv: Conv,
    algorithm: M,
    /// The weights in the order that [`ConvAlgorithm`] takes. Each forward pass fills them anew.
    taps: Buffer,
    /// The gradient of `taps`, in the same order.
    tap_gradient: Buffer,
}

impl<M: ConvAlgorithm> Layer for ConvLayer<M> {
    fn reserve(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let needs_gradient = matches!(ctx.inputs.mode, Mode::Training { .. });
        let taps = ctx.parameter(self.conv.weight).len();
        reserve(&mut self.taps, taps)?;
        reserve(&mut self.tap_gradient, if needs_gradient { taps } else { 0 })?;
        self.algorithm.reserve(ctx.threads, ctx.rows(), needs_gradient)
    }

    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let Conv { input, from, to, size, weight, bias, .. } = self.conv;
        let (weight, positions) = (ctx.parameter(weight), size * size);
        // Reorder `[filter][channel][position]` into `[position][channel][filter]`, where a
        // position is a row and a column of the filter.
        let planes = self.taps.resize(weight.len()).chunks_exact_mut(from.channels * to.channels);
        ctx.threads.run_tasks(
            weight.len() * MOVE_COST,
            planes.enumerate(),
            |(position, plane), _| {
                for (band, first_filter) in weight
                    .chunks(BAND_FILTERS * from.channels * positions)
                    .zip((0..).step_by(BAND_FILTERS))
                {
                    for (channel, taps) in plane.chunks_exact_mut(to.channels).enumerate() {
                        for (tap, filter) in taps[first_filter..]
                            .iter_mut()
                            .zip(band.chunks_exact(from.channels * positions))
                        {
                            *tap = filter[channel * positions + position];
                        }
                    }
                }
            },
        );
        self.algorithm.forward(
            ctx.threads,
            &ctx.node_outputs[input],
            &self.taps,
            ctx.parameter(bias),
            output,
        );
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let Conv { input, from, to, size, weight, bias, .. } = self.conv;
        let gradients = ConvGradients {
            output: back.output,
            output_gradient: back.gradient,
            input_gradient: &mut back.node_gradients[input],
            tap_gradient: self.tap_gradient.resize(self.taps.len()),
            bias_gradient: back.parameters[bias].values(),
        };
        self.algorithm.backward(ctx.threads, &ctx.node_outputs[input], &self.taps, gradients);

        let (tap_gradient, positions) = (&*self.tap_gradient, size * size);
        // Reorder the taps' gradient back into the parameter's layout.
        let bands = (0..to.channels)
            .step_by(BAND_FILTERS)
            .zip(back.parameters[weight].chunks(BAND_FILTERS * from.channels * positions));
        ctx.threads.run_tasks(
            tap_gradient.len() * MOVE_COST,
            bands,
            |(first_filter, mut band), _| {
                let band = band.values();
                for (position, plane) in
                    tap_gradient.chunks_exact(from.channels * to.channels).enumerate()
                {
                    for (channel, taps) in plane.chunks_exact(to.channels).enumerate() {
                        for (tap, filter) in taps[first_filter..]
                            .iter()
                            .zip(band.chunks_exact_mut(from.channels * positions))
                        {
                            filter[channel * positions + position] += tap;
                        }
                    }
                }
            },
        );
    }
}
