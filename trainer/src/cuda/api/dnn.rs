//! Convolutions of images that lie channel by channel, through cuDNN.
//!
//! Only algorithms that repeat their bits can be named here. cuDNN's own choice includes some that
//! add with atomics, and a timed choice differs from run to run.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;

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

use super::library::Fault;
use super::versions::require_cudnn;
use super::{Buffer, Context, Span, Stream, Sum};
use crate::error::{Error, Result};
use crate::model::{Conv, Image};

/// A method that needs more gives way to the plain product. Free memory never decides.
const MOST_WORKSPACE: usize = 1 << 30;
const UNSUPPORTED: &str = "cuDNN refuses the shape of one of the convolutions; use smaller pictures or \
                           a lower --batch_size, with a new --save_dir";

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// An implicit matrix product, which takes all but extreme shapes.
    Product,
    Fourier,
    Winograd,
}

pub struct Dnn {
    context: Context,
    raw: cudnnHandle_t,
    uses_tf32: bool,
    /// In words, so that it may be as large as any other buffer.
    workspace: RefCell<Buffer<u64>>,
}

/// One layer at one size of batch.
pub struct Convolution {
    input: cudnnTensorDescriptor_t,
    output: cudnnTensorDescriptor_t,
    filters: cudnnFilterDescriptor_t,
    geometry: cudnnConvolutionDescriptor_t,
    /// The values in the input, the filters and the output.
    lens: [usize; 3],
    preferred: Method,
    /// For each direction, once it has run: its method, and the bytes of its workspace.
    plans: [Option<(Method, usize)>; 3],
}

impl Method {
    fn forward(self) -> cudnnConvolutionFwdAlgo_t {
        match self {
            Self::Product => CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
            Self::Fourier => CUDNN_CONVOLUTION_FWD_ALGO_FFT,
            Self::Winograd => CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED,
        }
    }

    fn to_input(self) -> cudnnConvolutionBwdDataAlgo_t {
        match self {
            Self::Product => CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
            Self::Fourier => CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT,
            Self::Winograd => CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED,
        }
    }

    fn to_filters(self) -> cudnnConvolutionBwdFilterAlgo_t {
        match self {
            Self::Product => CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,
            Self::Fourier => CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT,
            Self::Winograd => CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED,
        }
    }
}

impl Dnn {
    /// `stream` takes all of its work, and must outlive it.
    pub fn new(stream: &Stream, uses_tf32: bool) -> Result<Self> {
        require_cudnn()?;
        let (context, mut raw) = (stream.context, ptr::null_mut());
        // SAFETY: the only pointer is to a local.
        context.run(|| unsafe { call!(cudnn::cudnnCreate(&mut raw)) })?;
        let dnn = Self { context, raw, uses_tf32, workspace: Buffer::new(context).into() };
        // SAFETY: both are alive.
        context.run(|| unsafe { call!(cudnn::cudnnSetStream(raw, stream.raw.cast())) })?;
        Ok(dnn)
    }

    pub fn describe(&self, conv: &Conv, rows: usize, preferred: Method) -> Result<Convolution> {
        let int = |size: usize| i32::try_from(size).unwrap_or(i32::MAX);
        let (size, padding) = (int(conv.size), int(conv.padding));
        let (stride, math) =
            (int(conv.stride), if self.uses_tf32 { CUDNN_DEFAULT_MATH } else { CUDNN_FMA_MATH });
        let filters = conv.to.channels * conv.from.channels * conv.size * conv.size;
        let mut it = Convolution {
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
            for (tensor, image) in [(&mut it.input, conv.from), (&mut it.output, conv.to)] {
                let Image { channels, height, width } = image;
                let [n, c, h, w] = [rows, channels, height, width].map(int);
                call!(cudnn::cudnnCreateTensorDescriptor(tensor))?;
                call!(cudnn::cudnnSetTensor4dDescriptor(*tensor, layout, float, n, c, h, w))?;
            }
            let [k, c] = [conv.to.channels, conv.from.channels].map(int);
            call!(cudnn::cudnnCreateFilterDescriptor(&mut it.filters))?;
            call!(cudnn::cudnnSetFilter4dDescriptor(it.filters, float, layout, k, c, size, size))?;
            call!(cudnn::cudnnCreateConvolutionDescriptor(&mut it.geometry))?;
            call!(cudnn::cudnnSetConvolution2dDescriptor(
                it.geometry,
                padding,
                padding,
                stride,
                stride,
                1,
                1,
                CUDNN_CROSS_CORRELATION,
                float
            ))?;
            call!(cudnn::cudnnSetConvolutionMathType(it.geometry, math))
        })?;
        Ok(it)
    }

    pub fn forward(
        &self,
        it: &mut Convolution,
        output: Span<'_, f32>,
        input: Span<'_, f32>,
        filters: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(it.lens, [input.len, filters.len, output.len]);
        let (x, w, y, geometry) = (it.input, it.filters, it.output, it.geometry);
        // SAFETY: the descriptors are set, and the pointer is to a local.
        let measure = |method: Method, bytes: &mut usize| unsafe {
            call!(cudnn::cudnnGetConvolutionForwardWorkspaceSize(
                self.raw,
                x,
                w,
                geometry,
                y,
                method.forward(),
                bytes
            ))
        };
        // SAFETY: the spans have the descriptors' sizes, and the workspace has `bytes`.
        self.run(it, 0, measure, |method, workspace, bytes| unsafe {
            call!(cudnn::cudnnConvolutionForward(
                self.raw,
                factor(true),
                x,
                input.pointer(),
                w,
                filters.pointer(),
                geometry,
                method.forward(),
                workspace,
                bytes,
                factor(false),
                y,
                output.pointer()
            ))
        })
    }

    pub fn back_to_input(
        &self,
        it: &mut Convolution,
        target: Sum<'_>,
        gradient: Span<'_, f32>,
        filters: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(it.lens, [target.span.len, filters.len, gradient.len]);
        let (x, w, y, geometry) = (it.input, it.filters, it.output, it.geometry);
        // SAFETY: as in `forward`.
        let measure = |method: Method, bytes: &mut usize| unsafe {
            call!(cudnn::cudnnGetConvolutionBackwardDataWorkspaceSize(
                self.raw,
                w,
                y,
                geometry,
                x,
                method.to_input(),
                bytes
            ))
        };
        // SAFETY: as in `forward`.
        self.run(it, 1, measure, |method, workspace, bytes| unsafe {
            call!(cudnn::cudnnConvolutionBackwardData(
                self.raw,
                factor(true),
                w,
                filters.pointer(),
                y,
                gradient.pointer(),
                geometry,
                method.to_input(),
                workspace,
                bytes,
                factor(target.adds),
                x,
                target.span.pointer()
            ))
        })
    }

    pub fn back_to_filters(
        &self,
        it: &mut Convolution,
        target: Sum<'_>,
        gradient: Span<'_, f32>,
        input: Span<'_, f32>,
    ) -> Result<()> {
        assert_eq!(it.lens, [input.len, target.span.len, gradient.len]);
        let (x, w, y, geometry) = (it.input, it.filters, it.output, it.geometry);
        // SAFETY: as in `forward`.
        let measure = |method: Method, bytes: &mut usize| unsafe {
            call!(cudnn::cudnnGetConvolutionBackwardFilterWorkspaceSize(
                self.raw,
                x,
                y,
                geometry,
                w,
                method.to_filters(),
                bytes
            ))
        };
        // SAFETY: as in `forward`.
        self.run(it, 2, measure, |method, workspace, bytes| unsafe {
            call!(cudnn::cudnnConvolutionBackwardFilter(
                self.raw,
                factor(true),
                x,
                input.pointer(),
                y,
                gradient.pointer(),
                geometry,
                method.to_filters(),
                workspace,
                bytes,
                factor(target.adds),
                w,
                target.span.pointer()
            ))
        })
    }

    /// cuDNN is told of exactly the workspace that it asked for. What else has run before, and so
    /// how much there is, differs after a restart and must not steer it.
    fn run(
        &self,
        convolution: &mut Convolution,
        direction: usize,
        measure: impl Fn(Method, &mut usize) -> Result<(), Fault>,
        convolve: impl FnOnce(Method, *mut c_void, usize) -> Result<(), Fault>,
    ) -> Result<()> {
        let (method, bytes) = match &mut convolution.plans[direction] {
            Some(plan) => *plan,
            none => *none.insert(self.attempt(|| plan(convolution.preferred, measure))?),
        };
        let mut workspace = self.workspace.borrow_mut();
        let workspace = workspace.take(bytes.div_ceil(size_of::<u64>()))?;
        self.attempt(|| convolve(method, workspace.pointer(), bytes))
    }

    /// A shape that cuDNN refuses is no failure of the GPU: a restart would meet it again.
    fn attempt<T>(&self, calls: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
        self.context.run(|| Ok(calls()))?.map_err(|fault| match fault.is_unsupported_case() {
            true => Error::NoCuda { problem: UNSUPPORTED.to_owned() },
            false => fault.on_gpu(self.context.id),
        })
    }
}

fn plan(
    preferred: Method,
    measure: impl Fn(Method, &mut usize) -> Result<(), Fault>,
) -> Result<(Method, usize), Fault> {
    let mut bytes = 0;
    match measure(preferred, &mut bytes) {
        Ok(()) if bytes <= MOST_WORKSPACE => Ok((preferred, bytes)),
        // These are cuDNN's ways to say "not supported".
        Ok(()) | Err(Fault { status: Some(3000..4000), .. }) => {
            measure(Method::Product, &mut bytes).map(|()| (Method::Product, bytes))
        }
        Err(fault) => Err(fault),
    }
}

/// One or zero, as cuDNN takes it.
fn factor(is_one: bool) -> *const c_void {
    static FACTORS: [f32; 2] = [0.0, 1.0];
    ptr::from_ref(&FACTORS[usize::from(is_one)]).cast()
}

impl Drop for Dnn {
    fn drop(&mut self) {
        // SAFETY: it came from `cudnnCreate`, and is destroyed only here.
        self.context.release(|| unsafe { call!(cudnn::cudnnDestroy(self.raw)) });
    }
}

impl Drop for Convolution {
    fn drop(&mut self) {
        // SAFETY: each that is not null was made by `describe`. Queued work does not refer to them.
        unsafe {
            for tensor in [self.input, self.output].into_iter().filter(|it| !it.is_null()) {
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
