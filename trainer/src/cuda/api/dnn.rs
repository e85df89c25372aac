//! Convolutions of channels-first images, through cuDNN.
//!
//! Only deterministic algorithms can be named here. cuDNN's own choice includes some that add with
//! atomics, and a choice by timing differs from run to run.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use cudarc::cudnn::sys::cudnnConvolutionBwdDataAlgo_t::{self, *};
use cudarc::cudnn::sys::cudnnConvolutionBwdFilterAlgo_t::{self, *};
use cudarc::cudnn::sys::cudnnConvolutionFwdAlgo_t::{self, *};
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::CUDNN_DATA_FLOAT;
use cudarc::cudnn::sys::cudnnMathType_t::{CUDNN_DEFAULT_MATH, CUDNN_FMA_MATH};
use cudarc::cudnn::sys::cudnnTensorFormat_t::CUDNN_TENSOR_NCHW;
use cudarc::cudnn::sys::{
    cudnnConvolutionDescriptor_t, cudnnFilterDescriptor_t, cudnnHandle_t, cudnnTensorDescriptor_t,
};

use super::library::{self, CallError};
use super::{Buffer, Context, OutputSpan, Span, Stream};
use crate::error::{Error, Result};
use crate::model::{Conv, Image};
use crate::option_names::{BATCH_SIZE, SAVE_DIR};

/// If the preferred algorithm needs a larger workspace, it is passed over. The amount of free memory
/// never decides, since it differs from run to run.
const MAX_WORKSPACE: usize = 1 << 30;

/// The algorithms that are tried in turn if cuDNN refuses the preferred one.
const FALLBACKS: [ConvAlgorithm; 5] = [
    ConvAlgorithm::ImplicitGemm,
    ConvAlgorithm::PlainImplicitGemm,
    ConvAlgorithm::Winograd,
    ConvAlgorithm::TiledFft,
    ConvAlgorithm::Fft,
];

/// The deterministic families of cuDNN's convolution algorithms.
#[derive(Clone, Copy, PartialEq)]
pub enum ConvAlgorithm {
    /// An implicit matrix product, which takes all but extreme shapes.
    ImplicitGemm,
    /// The same without a table of indices. Its backward passes add with atomics, so those of
    /// `ImplicitGemm` stand in for them.
    PlainImplicitGemm,
    Fft,
    TiledFft,
    Winograd,
}

/// The three computations of a convolution layer.
#[derive(Clone, Copy)]
enum Direction {
    Forward,
    InputGradient,
    FilterGradient,
}

/// A cuDNN handle, which queues convolutions on one stream.
pub struct Dnn {
    context: Context,
    raw: cudnnHandle_t,
    uses_tf32: bool,
    /// The workspace, in 8-byte words, since a buffer's limit is on its number of elements.
    workspace: RefCell<Buffer<u64>>,
    /// Keeps the stream alive for as long as the handle refers to it.
    _stream: Rc<Stream>,
}

/// cuDNN's descriptors for one convolution layer at one batch size.
pub struct Convolution {
    /// The name of the layer's filters, and its batch size, for messages.
    description: String,
    input: cudnnTensorDescriptor_t,
    output: cudnnTensorDescriptor_t,
    filters: cudnnFilterDescriptor_t,
    geometry: cudnnConvolutionDescriptor_t,
    /// The number of values in the input, the filters and the output.
    lens: [usize; 3],
    /// The algorithm to use, if cuDNN supports it within [`MAX_WORKSPACE`].
    preferred: ConvAlgorithm,
    /// For each [`Direction`] that has run, the chosen algorithm and the bytes of its workspace.
    plans: [Option<(ConvAlgorithm, usize)>; 3],
}

impl ConvAlgorithm {
    fn forward(self) -> cudnnConvolutionFwdAlgo_t {
        match self {
            Self::ImplicitGemm => CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
            Self::PlainImplicitGemm => CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
            Self::Fft => CUDNN_CONVOLUTION_FWD_ALGO_FFT,
            Self::TiledFft => CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING,
            Self::Winograd => CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED,
        }
    }

    fn backward_data(self) -> cudnnConvolutionBwdDataAlgo_t {
        match self {
            Self::ImplicitGemm | Self::PlainImplicitGemm => CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
            Self::TiledFft => CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING,
            Self::Fft => CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT,
            Self::Winograd => CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED,
        }
    }

    fn backward_filter(self) -> cudnnConvolutionBwdFilterAlgo_t {
        match self {
            Self::ImplicitGemm | Self::PlainImplicitGemm => CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,
            Self::TiledFft => CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING,
            Self::Fft => CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT,
            Self::Winograd => CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED,
        }
    }
}

impl Dnn {
    /// Creates a handle that queues all its work on `stream`.
    pub fn new(stream: &Rc<Stream>, uses_tf32: bool) -> Result<Self> {
        library::cudnn().require()?;
        let (context, mut raw) = (stream.context, ptr::null_mut());
        // SAFETY: the only pointer is to a local.
        context.run(|| unsafe { call!(cudnn::cudnnCreate(&mut raw)) })?;
        let workspace = Buffer::new(context).into();
        let dnn = Self { context, raw, uses_tf32, workspace, _stream: stream.clone() };
        // SAFETY: the handle is alive, and `dnn` keeps the stream alive for as long as the handle.
        context.run(|| unsafe { call!(cudnn::cudnnSetStream(raw, stream.raw.cast())) })?;
        Ok(dnn)
    }

    /// Makes the descriptors for `conv`, whose filters have this `name`, on a batch of `rows` images.
    pub fn describe(
        &self,
        name: &str,
        conv: &Conv,
        rows: usize,
        preferred: ConvAlgorithm,
    ) -> Result<Convolution> {
        let to_i32 = |size: usize| i32::try_from(size).unwrap_or(i32::MAX);
        let (size, padding) = (to_i32(conv.size), to_i32(conv.padding));
        let (stride, math) =
            (to_i32(conv.stride), if self.uses_tf32 { CUDNN_DEFAULT_MATH } else { CUDNN_FMA_MATH });
        let filters = conv.to.channels * conv.from.channels * conv.size * conv.size;
        let mut layer = Convolution {
            description: format!("{name:?} on {rows} pictures"),
            input: ptr::null_mut(),
            output: ptr::null_mut(),
            filters: ptr::null_mut(),
            geometry: ptr::null_mut(),
            lens: [rows * conv.from.len(), filters, rows * conv.to.len()],
            preferred,
            plans: [None; 3],
        };
        let (layout, float) = (CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT);
        // SAFETY: each descriptor is made before it is set, and all else is passed by value.
        self.context.run(|| unsafe {
            for (tensor, image) in [(&mut layer.input, conv.from), (&mut layer.output, conv.to)] {
                let Image { channels, height, width } = image;
                let [n, c, h, w] = [rows, channels, height, width].map(to_i32);
                call!(cudnn::cudnnCreateTensorDescriptor(tensor))?;
                call!(cudnn::cudnnSetTensor4dDescriptor(*tensor, layout, float, n, c, h, w))?;
            }
            let [k, c] = [conv.to.channels, conv.from.channels].map(to_i32);
            call!(cudnn::cudnnCreateFilterDescriptor(&mut layer.filters))?;
            call!(cudnn::cudnnSetFilter4dDescriptor(
                layer.filters,
                float,
                layout,
                k,
                c,
                size,
                size
            ))?;
            call!(cudnn::cudnnCreateConvolutionDescriptor(&mut layer.geometry))?;
            call!(cudnn::cudnnSetConvolution2dDescriptor(
                layer.geometry,
                padding,
                padding,
                stride,
                stride,
                1,
                1,
                CUDNN_CROSS_CORRELATION,
                float
            ))?;
            call!(cudnn::cudnnSetConvolutionMathType(layer.geometry, math))
        })?;
        Ok(layer)
    }

    pub fn forward(
        &self,
        layer: &mut Convolution,
        output: Span<'_, f32>,
        input: Span<'_, f32>,
        filters: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(layer.lens, [input.len, filters.len, output.len]);
        let (x, w, y, geometry) = (layer.input, layer.filters, layer.output, layer.geometry);
        // SAFETY: the descriptors are set, and the pointer is to a local.
        let workspace_size = |algorithm: ConvAlgorithm, bytes: &mut usize| unsafe {
            call!(cudnn::cudnnGetConvolutionForwardWorkspaceSize(
                self.raw,
                x,
                w,
                geometry,
                y,
                algorithm.forward(),
                bytes
            ))
        };
        // SAFETY: the spans have the descriptors' sizes, and the workspace has `bytes`.
        self.run(layer, Direction::Forward, workspace_size, |algorithm, workspace, bytes| unsafe {
            call!(cudnn::cudnnConvolutionForward(
                self.raw,
                one_or_zero(true),
                x,
                input.pointer(),
                w,
                filters.pointer(),
                geometry,
                algorithm.forward(),
                workspace,
                bytes,
                one_or_zero(false),
                y,
                output.pointer()
            ))
        })
    }

    pub fn input_gradient(
        &self,
        layer: &mut Convolution,
        target: OutputSpan<'_>,
        gradient: Span<'_, f32>,
        filters: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(layer.lens, [target.span.len, filters.len, gradient.len]);
        let (x, w, y, geometry) = (layer.input, layer.filters, layer.output, layer.geometry);
        // SAFETY: as in `forward`.
        let workspace_size = |algorithm: ConvAlgorithm, bytes: &mut usize| unsafe {
            call!(cudnn::cudnnGetConvolutionBackwardDataWorkspaceSize(
                self.raw,
                w,
                y,
                geometry,
                x,
                algorithm.backward_data(),
                bytes
            ))
        };
        // SAFETY: as in `forward`.
        self.run(
            layer,
            Direction::InputGradient,
            workspace_size,
            |algorithm, workspace, bytes| unsafe {
                call!(cudnn::cudnnConvolutionBackwardData(
                    self.raw,
                    one_or_zero(true),
                    w,
                    filters.pointer(),
                    y,
                    gradient.pointer(),
                    geometry,
                    algorithm.backward_data(),
                    workspace,
                    bytes,
                    one_or_zero(target.adds),
                    x,
                    target.span.pointer()
                ))
            },
        )
    }

    pub fn filter_gradient(
        &self,
        layer: &mut Convolution,
        target: OutputSpan<'_>,
        gradient: Span<'_, f32>,
        input: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(layer.lens, [input.len, target.span.len, gradient.len]);
        let (x, w, y, geometry) = (layer.input, layer.filters, layer.output, layer.geometry);
        // SAFETY: as in `forward`.
        let workspace_size = |algorithm: ConvAlgorithm, bytes: &mut usize| unsafe {
            call!(cudnn::cudnnGetConvolutionBackwardFilterWorkspaceSize(
                self.raw,
                x,
                y,
                geometry,
                w,
                algorithm.backward_filter(),
                bytes
            ))
        };
        // SAFETY: as in `forward`.
        self.run(
            layer,
            Direction::FilterGradient,
            workspace_size,
            |algorithm, workspace, bytes| unsafe {
                call!(cudnn::cudnnConvolutionBackwardFilter(
                    self.raw,
                    one_or_zero(true),
                    x,
                    input.pointer(),
                    y,
                    gradient.pointer(),
                    geometry,
                    algorithm.backward_filter(),
                    workspace,
                    bytes,
                    one_or_zero(target.adds),
                    w,
                    target.span.pointer()
                ))
            },
        )
    }

    /// Runs one of the three directions. cuDNN is given exactly the workspace that it asked for.
    /// The buffer may be larger, but its size depends on what ran before, which differs after a
    /// restart and must not steer cuDNN.
    fn run(
        &self,
        convolution: &mut Convolution,
        direction: Direction,
        workspace_size: impl Fn(ConvAlgorithm, &mut usize) -> Result<(), CallError>,
        convolve: impl Fn(ConvAlgorithm, *mut c_void, usize) -> Result<(), CallError>,
    ) -> Result<()> {
        let launch = |algorithm, bytes: usize| {
            let mut workspace = self.workspace.borrow_mut();
            let workspace = workspace.resize(bytes.div_ceil(size_of::<u64>()))?;
            self.try_call(|| convolve(algorithm, workspace.pointer(), bytes))
        };
        let plan = &mut convolution.plans[direction as usize];
        if let Some((algorithm, bytes)) = *plan {
            return launch(algorithm, bytes)?.map_err(|it| it.into_gpu_error(self.context.id));
        }
        let mut first_refusal = None;
        let fallbacks = FALLBACKS.map(|algorithm| (algorithm, usize::MAX));
        for (algorithm, limit) in
            [(convolution.preferred, MAX_WORKSPACE)].into_iter().chain(fallbacks)
        {
            let mut bytes = 0;
            // cuDNN may name a workspace for a shape that it refuses only when asked to run it.
            let outcome = match self.try_call(|| workspace_size(algorithm, &mut bytes))? {
                Ok(()) if bytes > limit => continue,
                Ok(()) => launch(algorithm, bytes)?,
                refused => refused,
            };
            match outcome {
                Ok(()) => {
                    *plan = Some((algorithm, bytes));
                    return Ok(());
                }
                Err(refusal) => first_refusal.get_or_insert(refusal.text),
            };
        }
        let pass = match direction {
            Direction::Forward => "the forward pass",
            Direction::InputGradient => "the input's gradient",
            Direction::FilterGradient => "the filters' gradient",
        };
        let problem = format!(
            "cuDNN has no deterministic algorithm for {pass} of {}: {}; use smaller pictures or \
             a lower {BATCH_SIZE}, with a new {SAVE_DIR}",
            convolution.description,
            first_refusal.expect("a fallback has no limit"),
        );
        Err(Error::NoCuda { problem })
    }

    /// Runs `call`. The inner error is cuDNN's refusal of the shape, and the outer one any other
    /// failure.
    fn try_call(
        &self,
        call: impl FnOnce() -> Result<(), CallError>,
    ) -> Result<Result<(), CallError>> {
        self.context.run(|| match call() {
            Err(call_error) if !call_error.is_refusal() => Err(call_error),
            outcome => Ok(outcome),
        })
    }
}

/// Returns a pointer to one or zero, as cuDNN takes its scaling factors.
fn one_or_zero(is_one: bool) -> *const c_void {
    static FACTORS: [f32; 2] = [0.0, 1.0];
    ptr::from_ref(&FACTORS[usize::from(is_one)]).cast()
}

impl Drop for Dnn {
    fn drop(&mut self) {
        // SAFETY: the handle came from `cudnnCreate`, and is destroyed only here.
        self.context.release(|| unsafe { call!(cudnn::cudnnDestroy(self.raw)) });
    }
}

impl Drop for Convolution {
    fn drop(&mut self) {
        // SAFETY: each descriptor that is not null was made by `describe`. Queued work does not
        // refer to descriptors.
        unsafe {
            for tensor in [self.input, self.output].into_iter().filter(|tensor| !tensor.is_null()) {
                let _ = call!(cudnn::cudnnDestroyTensorDescriptor(tensor));
            }
            if !self.filters.is_null() {
                let _ = call!(cudnn::cudnnDestroyFilterDescriptor(self.filters));
            }
            if !self.geometry.is_null() {
                let _ = call!(cudnn::cudnnDestroyConvolutionDescriptor(self.geometry));
            }
        }
    }
}
