//! Our own kernels, as typed functions. `../kernels` has their source, and says what they do.
//!
//! The list below also gives NVRTC their prototypes, so a definition that differs from its call
//! does not compile.

use std::ffi::{CString, c_void};
use std::ptr;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{CUfunction, CUmodule};

use super::{Context, OutputSpan, Span, Stream, compiler};
use crate::error::Result;
use crate::model::Activation;

const THREADS_PER_BLOCK: u32 = 256;
const PRELUDE: &str = include_str!("../kernels/prelude.cu");
const DEFINITIONS: [&str; 6] = [
    include_str!("../kernels/elementwise.cu"),
    include_str!("../kernels/images.cu"),
    include_str!("../kernels/interactions.cu"),
    include_str!("../kernels/losses.cu"),
    include_str!("../kernels/sequences.cu"),
    include_str!("../kernels/similarity.cu"),
];

/// A value of a sparse matrix, and its column.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub column: u32,
    pub weight: f32,
}

/// A sample's label and weight, as the loss kernels read them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    pub value: f32,
    pub weight: f32,
}

/// A partial softmax over some logits: the largest logit, and the sum of `exp(logit − largest)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SoftmaxPartial {
    largest: f64,
    sum: f64,
}

/// A value that can be passed to a kernel. It is encoded in two words, of which the driver reads as
/// many bytes as the kernel's parameter has.
trait Argument: Copy {
    fn words(self) -> [u64; 2];
}

const _: () = assert!(cfg!(target_endian = "little"));

impl<T: Copy> Argument for Span<'_, T> {
    fn words(self) -> [u64; 2] {
        [self.address, 0]
    }
}

impl Argument for OutputSpan<'_> {
    fn words(self) -> [u64; 2] {
        [self.span.address, self.adds.into()]
    }
}

impl Argument for u32 {
    fn words(self) -> [u64; 2] {
        [self.into(), 0]
    }
}

/// A size is capped at `i32::MAX`. No buffer is longer, so capping a larger size, such as a huge
/// stride, changes no result.
impl Argument for usize {
    fn words(self) -> [u64; 2] {
        (self.min(i32::MAX as usize) as u32).words()
    }
}

impl Argument for f32 {
    fn words(self) -> [u64; 2] {
        self.to_bits().words()
    }
}

impl Argument for Activation {
    fn words(self) -> [u64; 2] {
        let function: u32 = match self {
            Self::Linear => 0,
            Self::Relu => 1,
            Self::Tanh => 2,
            Self::Sigmoid => 3,
        };
        function.words()
    }
}

/// An argument's type in Rust and in CUDA C++.
#[rustfmt::skip]
macro_rules! typed {
    (rust [$(const)? float]) => { Span<'_, f32> };
    (rust [$(const)? double]) => { Span<'_, f64> };
    (rust [$(const)? unsigned]) => { Span<'_, u32> };
    (rust [const Item]) => { Span<'_, u64> };
    (rust [const $element:ident]) => { Span<'_, $element> };
    (rust [$element:ident]) => { Span<'_, $element> };
    (rust OutputSpan) => { OutputSpan<'_> };
    (rust $scalar:ident) => { $scalar };
    (cuda [$($element:ident)+]) => { concat!(stringify!($($element)+), "*") };
    (cuda usize) => { "unsigned" };
    (cuda u32) => { "unsigned" };
    (cuda f32) => { "float" };
    (cuda $other:ident) => { stringify!($other) };
}

/// Declares a method of [`Kernels`] and a CUDA prototype for each kernel.
macro_rules! kernels {
    ($($name:ident($($argument:ident: $type:tt),*);)*) => {
        /// Identifies a kernel. The discriminant is the kernel's index in `NAMES`.
        #[allow(non_camel_case_types)]
        enum KernelName { $($name),* }

        const NAMES: &[&str] = &[$(stringify!($name)),*];
        const PROTOTYPES: &str = concat!($(
            "KERNEL ", stringify!($name), "(unsigned", $(", ", typed!(cuda $type),)* ");\n"
        ),*);

        #[allow(clippy::too_many_arguments)]
        impl Kernels<'_> {$(
            pub fn $name(self, threads: usize, $($argument: typed!(rust $type)),*) -> Result<()> {
                self.launch(KernelName::$name, threads, [threads.words(), $($argument.words()),*])
            }
        )*}
    };
}

kernels! {
    scale(target: OutputSpan, source: [const float], factor: f32);
    multiply(target: OutputSpan, left: [const float], right: [const float]);
    activate(output: [float], input: [const float], bias: [const float], channels: usize, pixels: usize, function: Activation);
    activate_back(target: OutputSpan, gradient: [const float], output: [const float], function: Activation);
    bias_back(sums: [float], gradient: [float], output: [const float], rows: usize, chunk: usize, channels: usize, pixels: usize, function: Activation);
    add_rows(target: OutputSpan, source: [const float], rows: usize, chunk: usize, width: usize);
    dropout(target: OutputSpan, source: [const float], key_low: u32, key_high: u32, threshold: u32, keep_scale: f32, first: u32, channels: usize, pixels: usize);
    copy_columns(target: OutputSpan, target_width: usize, target_column: usize, source: [const float], source_width: usize, source_column: usize, width: usize);
    pick_columns(output: [float], source: [const float], source_width: usize, columns: [const unsigned], width: usize);

    max_pool(output: [float], argmax: [unsigned], input: [const float], height: usize, width: usize, pooled_height: usize, pooled_width: usize, size: usize, stride: usize);
    max_pool_back(target: OutputSpan, gradient: [const float], argmax: [const unsigned], height: usize, width: usize, pooled_height: usize, pooled_width: usize, size: usize, stride: usize);
    lrn(output: [float], input: [const float], channels: usize, pixels: usize, reach: usize, weight: f32, beta: f32);
    lrn_split(shares: [float], gradient: [float], input: [const float], channels: usize, pixels: usize, reach: usize, weight: f32, beta: f32);
    lrn_back(target: OutputSpan, direct: [const float], shares: [const float], input: [const float], channels: usize, pixels: usize, reach: usize, weight: f32);

    sum_of_pairs(output: [float], input: [const float], count: usize, width: usize);
    sum_of_pairs_back(target: OutputSpan, gradient: [const float], input: [const float], count: usize, width: usize);
    dot_pairs(output: [float], input: [const float], count: usize, width: usize);
    dot_pairs_back(target: OutputSpan, gradient: [const float], input: [const float], count: usize, width: usize);

    squared_error(gradient: [float], losses: [double], outputs: [const float], labels: [const Label]);
    logistic(gradient: [float], losses: [double], logits: [const float], labels: [const Label]);
    softmax_lanes(partials: [SoftmaxPartial], logits: [const float], classes: usize, lanes: usize);
    softmax_rows(normalizers: [double], losses: [double], partials: [const SoftmaxPartial], logits: [const float], labels: [const Label], classes: usize, lanes: usize);
    softmax_back(gradient: [float], normalizers: [const double], logits: [const float], labels: [const Label], classes: usize);

    sparse_product(target: OutputSpan, starts: [const unsigned], entries: [const Entry], source: [const float], width: usize);
    sum_of_runs(target: OutputSpan, starts: [const unsigned], input: [const float], width: usize);
    max_of_runs(output: [float], starts: [const unsigned], input: [const float], width: usize);
    max_of_runs_back(target: OutputSpan, gradient: [const float], output: [const float], starts: [const unsigned], input: [const float], width: usize);

    dot_rows(output: [float], left: [const float], right: [const float], width: usize, factor: f32);
    inverse_lengths(output: [float], input: [const float], width: usize, min_length: f32);
    scale_rows(target: OutputSpan, source: [const float], factors: [const float], width: usize, factor: f32);
    normalize_back(target: OutputSpan, gradient: [const float], units: [const float], projections: [const float], inverses: [const float], width: usize);
    correct_pairs(logits: [float], items: [const Item], corrections: [const float], first_row: usize, columns: usize, masked_logit: f32);
}

/// Returns the CUDA source of all the kernels.
pub fn source() -> String {
    [PRELUDE, PROTOTYPES].into_iter().chain(DEFINITIONS).collect()
}

/// The kernels, loaded on one GPU.
pub struct Module {
    context: Context,
    raw: CUmodule,
    functions: Vec<CUfunction>,
}

/// Queues kernels on a stream. The first argument of each method is the kernel's number of threads.
#[derive(Clone, Copy)]
pub struct Kernels<'a> {
    module: &'a Module,
    stream: &'a Stream,
}

impl Module {
    pub fn load(context: Context) -> Result<Self> {
        let (image, mut raw) =
            (compiler::image_for(context.architecture()?, source)?, ptr::null_mut());
        let start = image.as_ptr().cast();
        // SAFETY: the image is whole, as NVRTC made it.
        context.run(|| unsafe { call!(driver::cuModuleLoadData(&mut raw, start)) })?;
        let mut module = Self { context, raw, functions: Vec::new() };
        for &name in NAMES {
            let (name, mut function) = (CString::new(name).expect("a name"), ptr::null_mut());
            // SAFETY: the module is loaded, and the name is a C string.
            context.run(|| unsafe {
                call!(driver::cuModuleGetFunction(&mut function, raw, name.as_ptr()))
            })?;
            module.functions.push(function);
        }
        Ok(module)
    }

    pub fn on<'a>(&'a self, stream: &'a Stream) -> Kernels<'a> {
        Kernels { module: self, stream }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module came from `cuModuleLoadData`, and none of its kernels is running.
        self.context.release(|| unsafe { call!(driver::cuModuleUnload(self.raw)) });
    }
}

impl Kernels<'_> {
    fn launch<const N: usize>(
        self,
        name: KernelName,
        threads: usize,
        mut words: [[u64; 2]; N],
    ) -> Result<()> {
        if threads == 0 {
            return Ok(());
        }
        let blocks = i32::try_from(threads)
            .expect("no buffer is longer")
            .cast_unsigned()
            .div_ceil(THREADS_PER_BLOCK);
        let (function, stream) = (self.module.functions[name as usize], self.stream.raw);
        let mut arguments = words.each_mut().map(|words| words.as_mut_ptr().cast::<c_void>());
        let (arguments, no_extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the arguments are those of the prototype that the kernel was compiled against, and
        // are copied before this returns. A kernel is given no pointer to the host's memory.
        self.stream.context.run(|| unsafe {
            call!(driver::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                THREADS_PER_BLOCK,
                1,
                1,
                0,
                stream,
                arguments,
                no_extra
            ))
        })
    }
}
