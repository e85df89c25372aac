//! Convolution by Winograd's method, on tiles of 4×4 outputs. A tile takes 36 multiplications in
//! place of 144 under a 3×3 filter, and 64 in place of 400 under a 5×5 one.
//!
//! Tiles and filters are transformed into *spectra* of `SPAN` × `SPAN` positions. Each position
//! takes one matrix product over the channels. The backward pass is the same, transposed.

use super::transform::{LANES, TILE, Transforms};
use super::{ConvAlgorithm, ConvGradients, reserve};
use crate::cpu::accumulator::Accumulator;
use crate::cpu::buffer::Buffer;
use crate::cpu::matrix::{Matrix, MatrixMut, add, add_rows};
use crate::cpu::thread_pool::ThreadPool;
use crate::error::Result;
use crate::model::{Conv, Image};

/// With fewer channels, the transforms cost more than they save.
const MIN_CHANNELS: usize = 32;
/// The number of tiles in one matrix product: enough to make the product fast, and few enough for
/// their spectra to stay cached.
const TILES_PER_PRODUCT: usize = 256;
/// A cost so high that the work is always shared among the threads.
const ALWAYS_PARALLEL: usize = usize::MAX;

/// Whether Winograd's method applies to `conv` and is faster, given filters of 3×3 or 5×5.
pub(super) fn is_suitable(conv: &Conv) -> bool {
    let has_suitable_channels =
        |image: Image| image.channels >= MIN_CHANNELS && image.channels.is_multiple_of(LANES);
    conv.stride == 1
        && has_suitable_channels(conv.from)
        && has_suitable_channels(conv.to)
        && conv.to.height.min(conv.to.width) >= 2 * TILE - 1
}

/// Winograd's algorithm for filters of `SIZE` × `SIZE`, with the buffers that it reuses.
pub(super) struct Winograd<const SIZE: usize, const SPAN: usize> {
    tiling: Tiling<SIZE, SPAN>,
    /// The filters' spectra, `[input channel][position][filter]`.
    filters: Buffer,
    scratch: Buffer,
}

/// Cuts a convolution's images into tiles, and transforms the tiles to and from spectra.
struct Tiling<const SIZE: usize, const SPAN: usize> {
    conv: Conv,
    transforms: Transforms<SIZE, SPAN>,
}

impl<const SIZE: usize, const SPAN: usize> Winograd<SIZE, SPAN> {
    pub fn new(conv: Conv) -> Self {
        let tiling = Tiling { conv, transforms: Transforms::new() };
        Self { tiling, filters: Buffer::default(), scratch: Buffer::default() }
    }
}

/// A tile's corner in the output.
type Corner = (usize, usize);

impl<const SIZE: usize, const SPAN: usize> Tiling<SIZE, SPAN> {
    const POSITIONS: usize = SPAN * SPAN;

    /// The number of values in a spectrum. The length is padded, or all the rows of a product would
    /// map to the same cache sets.
    fn spectrum_len(image: Image) -> usize {
        Self::POSITIONS * image.channels + LANES
    }

    /// Yields the top left corner of each tile of an image.
    fn corners(&self) -> impl Iterator<Item = Corner> + use<SIZE, SPAN> {
        let Image { height, width, .. } = self.conv.to;
        (0..height)
            .step_by(TILE)
            .flat_map(move |top| (0..width).step_by(TILE).map(move |left| (top, left)))
    }

    fn tiles_per_image(&self) -> usize {
        self.conv.to.height.div_ceil(TILE) * self.conv.to.width.div_ceil(TILE)
    }

    fn images_per_product(&self) -> usize {
        (TILES_PER_PRODUCT / self.tiles_per_image()).next_power_of_two().max(2)
    }

    /// The number of values in one image's spectra, for the input and for the output.
    fn spectra_lens(&self) -> [usize; 2] {
        [self.conv.from, self.conv.to]
            .map(|image| self.tiles_per_image() * Self::spectrum_len(image))
    }

    /// Maps a tile's row and column to the pixel's offset in the input image, or to `None` in the
    /// padding.
    fn input_offsets(&self, corner: Corner) -> impl Fn(usize, usize) -> Option<usize> {
        pixel_offsets(self.conv.from, corner, self.conv.padding)
    }

    /// Maps a tile's row and column to the pixel's offset in the output image, or to `None` past
    /// the edge.
    fn output_offsets(&self, corner: Corner) -> impl Fn(usize, usize) -> Option<usize> {
        pixel_offsets(self.conv.to, corner, 0)
    }

    /// Maps a position's row and column to its offset in a spectrum.
    fn spectrum_offsets(image: Image) -> impl Fn(usize, usize) -> Option<usize> {
        move |row, column| Some((row * SPAN + column) * image.channels)
    }

    /// Splits `spectra` into a matrix for each position, with a row for each spectrum and a column
    /// for each channel.
    fn matrices(spectra: &[f32], image: Image) -> impl Iterator<Item = Matrix<'_>> + Send {
        let whole = Matrix::new(spectra, spectra.len() / Self::spectrum_len(image));
        (0..Self::POSITIONS).map(move |position| {
            whole.columns(position * image.channels..(position + 1) * image.channels)
        })
    }

    /// Like [`Self::matrices`], for the results of products. With `adds`, a product is added to the
    /// matrix instead of overwriting it.
    fn matrices_mut(
        spectra: &mut [f32],
        image: Image,
        adds: bool,
    ) -> impl Iterator<Item = MatrixMut<'_>> + Send {
        let rows = spectra.len() / Self::spectrum_len(image);
        MatrixMut::new(spectra, rows).adding(adds).column_runs(image.channels).take(Self::POSITIONS)
    }

    /// Transforms each tile of `images` into a spectrum.
    fn transform_inputs(&self, threads: &ThreadPool, images: &[f32], spectra: &mut [f32]) {
        let from = self.conv.from;
        let images =
            images.chunks_exact(from.len()).zip(spectra.chunks_exact_mut(self.spectra_lens()[0]));
        threads.run_tasks(ALWAYS_PARALLEL, images, |(image, spectra), _| {
            for (corner, spectrum) in
                self.corners().zip(spectra.chunks_exact_mut(Self::spectrum_len(from)))
            {
                let source = source_from(image, self.input_offsets(corner));
                self.transforms.inputs.apply::<false>(
                    from.channels,
                    source,
                    spectrum,
                    Self::spectrum_offsets(from),
                );
            }
        });
    }

    /// Transforms the output's spectra back into images, adds the bias and applies the activation.
    fn finish_outputs(
        &self,
        threads: &ThreadPool,
        spectra: &[f32],
        bias: &[f32],
        images: &mut [f32],
    ) {
        let to = self.conv.to;
        let images =
            images.chunks_exact_mut(to.len()).zip(spectra.chunks_exact(self.spectra_lens()[1]));
        threads.run_tasks(ALWAYS_PARALLEL, images, |(image, spectra), _| {
            image.chunks_exact_mut(to.channels).for_each(|pixel| pixel.copy_from_slice(bias));
            for (corner, spectrum) in
                self.corners().zip(spectra.chunks_exact(Self::spectrum_len(to)))
            {
                let source = source_from(spectrum, Self::spectrum_offsets(to));
                self.transforms.outputs.apply::<true>(
                    to.channels,
                    source,
                    image,
                    self.output_offsets(corner),
                );
            }
            self.conv.activation.forward(image);
        });
    }

    /// Transforms the output's gradient into spectra, and also computes each image's part of the
    /// bias's gradient.
    fn transform_gradients(
        &self,
        threads: &ThreadPool,
        output: &[f32],
        gradient: &mut [f32],
        [spectra, bias_gradient]: [&mut [f32]; 2],
    ) {
        let (to, transform) = (self.conv.to, self.transforms.outputs.transposed());
        let images = output.chunks_exact(to.len()).zip(gradient.chunks_exact_mut(to.len()));
        let results = spectra
            .chunks_exact_mut(self.spectra_lens()[1])
            .zip(bias_gradient.chunks_exact_mut(to.channels));
        threads.run_tasks(
            ALWAYS_PARALLEL,
            images.zip(results),
            |((output, gradient), (spectra, bias_gradient)), _| {
                self.conv.activation.backward(output, gradient);
                bias_gradient.fill(0.0);
                add_rows(bias_gradient, gradient);
                for (corner, spectrum) in
                    self.corners().zip(spectra.chunks_exact_mut(Self::spectrum_len(to)))
                {
                    let source = source_from(gradient, self.output_offsets(corner));
                    transform.apply::<false>(
                        to.channels,
                        source,
                        spectrum,
                        Self::spectrum_offsets(to),
                    );
                }
            },
        );
    }

    /// Transforms the gradient of the input's spectra back into images, and adds those to `sums`.
    fn add_input_gradients(
        &self,
        threads: &ThreadPool,
        spectra: &[f32],
        sums: &mut Accumulator<'_>,
    ) {
        let (from, transform) = (self.conv.from, self.transforms.inputs.transposed());
        let images = spectra.chunks_exact(self.spectra_lens()[0]).zip(sums.chunks(from.len()));
        threads.run_tasks(ALWAYS_PARALLEL, images, |(spectra, mut sum), _| {
            for (corner, spectrum) in
                self.corners().zip(spectra.chunks_exact(Self::spectrum_len(from)))
            {
                let source = source_from(spectrum, Self::spectrum_offsets(from));
                transform.apply::<true>(
                    from.channels,
                    source,
                    sum.values(),
                    self.input_offsets(corner),
                );
            }
        });
    }

    /// Maps a filter's row and column to its offset in the taps, for one input channel.
    fn tap_offsets(&self, channel: usize) -> impl Fn(usize, usize) -> Option<usize> {
        let Conv { from, to, .. } = self.conv;
        move |row, column| Some(((row * SIZE + column) * from.channels + channel) * to.channels)
    }
}

fn pixel_offsets(
    image: Image,
    (top, left): Corner,
    padding: usize,
) -> impl Fn(usize, usize) -> Option<usize> {
    move |row, column| {
        let (y, x) = ((top + row).checked_sub(padding)?, (left + column).checked_sub(padding)?);
        (y < image.height && x < image.width).then_some((y * image.width + x) * image.channels)
    }
}

/// Turns a function that gives offsets into `values` into a source for a transform.
fn source_from<'a>(
    values: &'a [f32],
    offset: impl Fn(usize, usize) -> Option<usize>,
) -> impl Fn(usize, usize) -> Option<&'a [f32]> {
    move |row, column| offset(row, column).map(|start| &values[start..])
}

impl<const SIZE: usize, const SPAN: usize> ConvAlgorithm for Winograd<SIZE, SPAN> {
    fn reserve(&mut self, _: &ThreadPool, images: usize, needs_gradient: bool) -> Result<()> {
        let Conv { from, to, .. } = self.tiling.conv;
        let images = images.min(self.tiling.images_per_product());
        let filters = from.channels * Tiling::<SIZE, SPAN>::spectrum_len(to);
        let [inputs, outputs] = self.tiling.spectra_lens().map(|len| images * len);
        let [filter_gradient, bias_gradient] =
            if needs_gradient { [filters, images * to.channels] } else { [0; 2] };
        reserve(&mut self.filters, filters)?;
        reserve(
            &mut self.scratch,
            Buffer::len_of_parts([filter_gradient, inputs, outputs, bias_gradient]),
        )
    }

    fn forward(
        &mut self,
        threads: &ThreadPool,
        input: &[f32],
        taps: &[f32],
        bias: &[f32],
        output: &mut [f32],
    ) {
        let tiling = &self.tiling;
        let (Conv { from, to, .. }, chunk_images) = (tiling.conv, tiling.images_per_product());
        let spectrum_len = Tiling::<SIZE, SPAN>::spectrum_len(to);
        let filters = self.filters.resize(from.channels * spectrum_len);
        threads.run_tasks(
            ALWAYS_PARALLEL,
            filters.chunks_exact_mut(spectrum_len).enumerate(),
            |(channel, spectrum), _| {
                let (source, offset) = (
                    source_from(taps, tiling.tap_offsets(channel)),
                    Tiling::<SIZE, SPAN>::spectrum_offsets(to),
                );
                tiling.transforms.filters.apply::<false>(to.channels, source, spectrum, offset);
            },
        );

        let (matrices, matrices_mut) =
            (Tiling::<SIZE, SPAN>::matrices, Tiling::<SIZE, SPAN>::matrices_mut);
        for (input, output) in
            input.chunks(chunk_images * from.len()).zip(output.chunks_mut(chunk_images * to.len()))
        {
            let images = input.len() / from.len();
            let [inputs, outputs] =
                self.scratch.resize_into_parts(tiling.spectra_lens().map(|len| images * len));
            tiling.transform_inputs(threads, input, inputs);
            let products = matrices_mut(outputs, to, false)
                .zip(matrices(inputs, from).zip(matrices(filters, to)));
            threads.run_tasks(ALWAYS_PARALLEL, products, |(target, (inputs, filters)), _| {
                target.multiply(inputs, filters)
            });
            tiling.finish_outputs(threads, outputs, bias, output);
        }
    }

    fn backward(
        &mut self,
        threads: &ThreadPool,
        input: &[f32],
        _: &[f32],
        gradients: ConvGradients<'_, '_>,
    ) {
        let ConvGradients { output, output_gradient, input_gradient, tap_gradient, bias_gradient } =
            gradients;
        let (tiling, filters) = (&self.tiling, &*self.filters);
        let (Conv { from, to, .. }, chunk_images) = (tiling.conv, tiling.images_per_product());
        let (matrices, matrices_mut) =
            (Tiling::<SIZE, SPAN>::matrices, Tiling::<SIZE, SPAN>::matrices_mut);
        let inputs = input
            .chunks(chunk_images * from.len())
            .zip(input_gradient.chunks(chunk_images * from.len()));
        let outputs = output
            .chunks(chunk_images * to.len())
            .zip(output_gradient.chunks_mut(chunk_images * to.len()));
        for (part, ((input, mut input_gradient), (output, output_gradient))) in
            inputs.zip(outputs).enumerate()
        {
            let images = input.len() / from.len();
            let [input_len, output_len] = tiling.spectra_lens().map(|len| images * len);
            let [filter_gradient, inputs, gradient_spectra, bias_parts] = self
                .scratch
                .resize_into_parts([filters.len(), input_len, output_len, images * to.channels]);
            tiling.transform_inputs(threads, input, inputs);
            tiling.transform_gradients(
                threads,
                output,
                output_gradient,
                [gradient_spectra, bias_parts],
            );
            bias_parts.chunks_exact(to.channels).for_each(|part| add(bias_gradient, part));

            let products = matrices_mut(filter_gradient, to, part > 0)
                .zip(matrices(inputs, from).zip(matrices(gradient_spectra, to)));
            threads.run_tasks(ALWAYS_PARALLEL, products, |(target, (inputs, gradient)), _| {
                target.multiply(inputs.transposed(), gradient)
            });
            if input_gradient.is_needed() {
                let products = matrices_mut(inputs, from, false)
                    .zip(matrices(gradient_spectra, to).zip(matrices(filters, to)));
                threads.run_tasks(ALWAYS_PARALLEL, products, |(target, (gradient, filters)), _| {
                    target.multiply(gradient, filters.transposed())
                });
                tiling.add_input_gradients(threads, inputs, &mut input_gradient);
            }
        }

        // The first part of the scratch memory now holds the gradient of the filters' spectra,
        // summed over the whole batch.
        let transform = tiling.transforms.filters.transposed();
        let spectra =
            self.scratch[..filters.len()].chunks_exact(Tiling::<SIZE, SPAN>::spectrum_len(to));
        for (channel, spectrum) in spectra.enumerate() {
            let source = source_from(spectrum, Tiling::<SIZE, SPAN>::spectrum_offsets(to));
            transform.apply::<false>(
                to.channels,
                source,
                tap_gradient,
                tiling.tap_offsets(channel),
            );
        }
    }
}
