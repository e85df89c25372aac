//! Convolution by Winograd's method, on tiles of 4×4 outputs. A tile takes 36 multiplications in
//! place of 144 under a 3×3 filter, and 64 in place of 400 under a 5×5 one.
//!
//! Tiles and filters are transformed into *spectra* of `SPAN` × `SPAN` positions, which the code
//! calls places. Each place takes one matrix product over the channels. The backward pass is the
//! same, transposed.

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
/// The tiles of one product: enough to make it fast, and few enough for their spectra to stay cached.
const TILES_AT_ONCE: usize = 256;
/// A cost so high that the work is always shared among the threads.
const COST: usize = usize::MAX;

/// Whether Winograd's method applies to `conv` and is faster, given filters of 3×3 or 5×5.
pub(super) fn suits(conv: &Conv) -> bool {
    let fits =
        |image: Image| image.channels >= MIN_CHANNELS && image.channels.is_multiple_of(LANES);
    conv.stride == 1
        && fits(conv.from)
        && fits(conv.to)
        && conv.to.height.min(conv.to.width) >= 2 * TILE - 1
}

/// Winograd's algorithm for filters of `SIZE` × `SIZE`, with the buffers that it reuses.
pub(super) struct Winograd<const SIZE: usize, const SPAN: usize> {
    tiling: Tiling<SIZE, SPAN>,
    /// The filters' spectra, `[input channel][place][filter]`.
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
    const PLACES: usize = SPAN * SPAN;

    /// The number of values in a spectrum. It is padded, or all the rows of a product would map to
    /// the same cache sets.
    fn spectrum_len(image: Image) -> usize {
        Self::PLACES * image.channels + LANES
    }

    fn corners(&self) -> impl Iterator<Item = Corner> + use<SIZE, SPAN> {
        let Image { height, width, .. } = self.conv.to;
        (0..height)
            .step_by(TILE)
            .flat_map(move |top| (0..width).step_by(TILE).map(move |left| (top, left)))
    }

    fn tiles_per_image(&self) -> usize {
        self.conv.to.height.div_ceil(TILE) * self.conv.to.width.div_ceil(TILE)
    }

    fn images_at_once(&self) -> usize {
        (TILES_AT_ONCE / self.tiles_per_image()).next_power_of_two().max(2)
    }

    /// The number of values in one image's spectra, for the input and for the output.
    fn spectra_lens(&self) -> [usize; 2] {
        [self.conv.from, self.conv.to]
            .map(|image| self.tiles_per_image() * Self::spectrum_len(image))
    }

    /// Where the pixel at a tile's row and column lies in the input, unless it is padding.
    fn in_input(&self, corner: Corner) -> impl Fn(usize, usize) -> Option<usize> {
        pixel_in(self.conv.from, corner, self.conv.padding)
    }

    fn in_output(&self, corner: Corner) -> impl Fn(usize, usize) -> Option<usize> {
        pixel_in(self.conv.to, corner, 0)
    }

    fn in_spectrum(image: Image) -> impl Fn(usize, usize) -> Option<usize> {
        move |row, column| Some((row * SPAN + column) * image.channels)
    }

    /// Splits `spectra` into a matrix for each place, with a row for each spectrum and a column for
    /// each channel.
    fn places(spectra: &[f32], image: Image) -> impl Iterator<Item = Matrix<'_>> + Send {
        let whole = Matrix::new(spectra, spectra.len() / Self::spectrum_len(image));
        (0..Self::PLACES)
            .map(move |place| whole.columns(place * image.channels..(place + 1) * image.channels))
    }

    fn targets(
        spectra: &mut [f32],
        image: Image,
        adds: bool,
    ) -> impl Iterator<Item = MatrixMut<'_>> + Send {
        let rows = spectra.len() / Self::spectrum_len(image);
        MatrixMut::new(spectra, rows).adding(adds).column_runs(image.channels).take(Self::PLACES)
    }

    fn transform_inputs(&self, threads: &ThreadPool, images: &[f32], spectra: &mut [f32]) {
        let from = self.conv.from;
        let images =
            images.chunks_exact(from.len()).zip(spectra.chunks_exact_mut(self.spectra_lens()[0]));
        threads.run_tasks(COST, images, |(image, spectra), _| {
            for (corner, spectrum) in
                self.corners().zip(spectra.chunks_exact_mut(Self::spectrum_len(from)))
            {
                let source = reading(image, self.in_input(corner));
                self.transforms.inputs.apply::<false>(
                    from.channels,
                    source,
                    spectrum,
                    Self::in_spectrum(from),
                );
            }
        });
    }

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
        threads.run_tasks(COST, images, |(image, spectra), _| {
            image.chunks_exact_mut(to.channels).for_each(|pixel| pixel.copy_from_slice(bias));
            for (corner, spectrum) in
                self.corners().zip(spectra.chunks_exact(Self::spectrum_len(to)))
            {
                let source = reading(spectrum, Self::in_spectrum(to));
                self.transforms.outputs.apply::<true>(
                    to.channels,
                    source,
                    image,
                    self.in_output(corner),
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
            COST,
            images.zip(results),
            |((output, gradient), (spectra, bias_gradient)), _| {
                self.conv.activation.backward(output, gradient);
                bias_gradient.fill(0.0);
                add_rows(bias_gradient, gradient);
                for (corner, spectrum) in
                    self.corners().zip(spectra.chunks_exact_mut(Self::spectrum_len(to)))
                {
                    let source = reading(gradient, self.in_output(corner));
                    transform.apply::<false>(to.channels, source, spectrum, Self::in_spectrum(to));
                }
            },
        );
    }

    fn add_input_gradients(
        &self,
        threads: &ThreadPool,
        spectra: &[f32],
        sums: &mut Accumulator<'_>,
    ) {
        let (from, transform) = (self.conv.from, self.transforms.inputs.transposed());
        let images = spectra.chunks_exact(self.spectra_lens()[0]).zip(sums.chunks(from.len()));
        threads.run_tasks(COST, images, |(spectra, mut sum), _| {
            for (corner, spectrum) in
                self.corners().zip(spectra.chunks_exact(Self::spectrum_len(from)))
            {
                let source = reading(spectrum, Self::in_spectrum(from));
                transform.apply::<true>(from.channels, source, sum.values(), self.in_input(corner));
            }
        });
    }

    fn in_taps(&self, channel: usize) -> impl Fn(usize, usize) -> Option<usize> {
        let Conv { from, to, .. } = self.conv;
        move |row, column| Some(((row * SIZE + column) * from.channels + channel) * to.channels)
    }
}

fn pixel_in(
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
fn reading<'a>(
    values: &'a [f32],
    place: impl Fn(usize, usize) -> Option<usize>,
) -> impl Fn(usize, usize) -> Option<&'a [f32]> {
    move |row, column| place(row, column).map(|start| &values[start..])
}

impl<const SIZE: usize, const SPAN: usize> ConvAlgorithm for Winograd<SIZE, SPAN> {
    fn reserve(&mut self, _: &ThreadPool, images: usize, needs_gradient: bool) -> Result<()> {
        let Conv { from, to, .. } = self.tiling.conv;
        let images = images.min(self.tiling.images_at_once());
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
        let (Conv { from, to, .. }, count) = (tiling.conv, tiling.images_at_once());
        let spectrum_len = Tiling::<SIZE, SPAN>::spectrum_len(to);
        let filters = self.filters.take(from.channels * spectrum_len);
        threads.run_tasks(
            COST,
            filters.chunks_exact_mut(spectrum_len).enumerate(),
            |(channel, spectrum), _| {
                let (source, place) =
                    (reading(taps, tiling.in_taps(channel)), Tiling::<SIZE, SPAN>::in_spectrum(to));
                tiling.transforms.filters.apply::<false>(to.channels, source, spectrum, place);
            },
        );

        let (places, targets) = (Tiling::<SIZE, SPAN>::places, Tiling::<SIZE, SPAN>::targets);
        for (input, output) in
            input.chunks(count * from.len()).zip(output.chunks_mut(count * to.len()))
        {
            let images = input.len() / from.len();
            let [inputs, outputs] =
                self.scratch.take_parts(tiling.spectra_lens().map(|len| images * len));
            tiling.transform_inputs(threads, input, inputs);
            let products =
                targets(outputs, to, false).zip(places(inputs, from).zip(places(filters, to)));
            threads.run_tasks(COST, products, |(target, (inputs, filters)), _| {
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
        let (Conv { from, to, .. }, count) = (tiling.conv, tiling.images_at_once());
        let (places, targets) = (Tiling::<SIZE, SPAN>::places, Tiling::<SIZE, SPAN>::targets);
        let inputs =
            input.chunks(count * from.len()).zip(input_gradient.chunks(count * from.len()));
        let outputs =
            output.chunks(count * to.len()).zip(output_gradient.chunks_mut(count * to.len()));
        for (part, ((input, mut input_gradient), (output, output_gradient))) in
            inputs.zip(outputs).enumerate()
        {
            let images = input.len() / from.len();
            let [input_len, output_len] = tiling.spectra_lens().map(|len| images * len);
            let [filter_gradient, inputs, gradient_spectra, bias_parts] = self
                .scratch
                .take_parts([filters.len(), input_len, output_len, images * to.channels]);
            tiling.transform_inputs(threads, input, inputs);
            tiling.transform_gradients(
                threads,
                output,
                output_gradient,
                [gradient_spectra, bias_parts],
            );
            bias_parts.chunks_exact(to.channels).for_each(|part| add(bias_gradient, part));

            let products = targets(filter_gradient, to, part > 0)
                .zip(places(inputs, from).zip(places(gradient_spectra, to)));
            threads.run_tasks(COST, products, |(target, (inputs, gradient)), _| {
                target.multiply(inputs.transposed(), gradient)
            });
            if input_gradient.is_needed() {
                let products = targets(inputs, from, false)
                    .zip(places(gradient_spectra, to).zip(places(filters, to)));
                threads.run_tasks(COST, products, |(target, (gradient, filters)), _| {
                    target.multiply(gradient, filters.transposed())
                });
                tiling.add_input_gradients(threads, inputs, &mut input_gradient);
            }
        }

        let transform = tiling.transforms.filters.transposed();
        let spectra =
            self.scratch[..filters.len()].chunks_exact(Tiling::<SIZE, SPAN>::spectrum_len(to));
        for (channel, spectrum) in spectra.enumerate() {
            let source = reading(spectrum, Tiling::<SIZE, SPAN>::in_spectrum(to));
            transform.apply::<false>(to.channels, source, tap_gradient, tiling.in_taps(channel));
        }
    }
}
