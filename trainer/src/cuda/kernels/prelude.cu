// What all kernels share.
//
// A thread gathers what its own results need, in a fixed order, and no two threads write one value.
// There are no atomics and no barriers, so the bits depend on the shapes alone, and the same source
// runs thread by thread on a host. A long sum is cut into chunks, which a later launch adds up.
//
// Matrices are row-major, and images are channels-first. Every buffer has fewer than 2^31 values.

#define KERNEL extern "C" __global__ void

// Declares `i` as the thread's index, and returns from the threads that only pad the last block.
#define THREAD(i)                                             \
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i >= threads) return

// An output that a kernel overwrites or adds to. A gradient's first writer overwrites it, so no
// gradient has to be zeroed.
struct OutputSpan {
    float* values;
    bool adds;

    __device__ void put(unsigned i, float value) const {
        values[i] = adds ? values[i] + value : value;
    }
};

// A value of a sparse matrix, and its column.
struct Entry {
    unsigned column;
    float weight;
};

// A sample's label and weight.
struct Label {
    float value;
    float weight;
};

// The largest of some logits, and their sum of exp(logit - largest).
struct SoftmaxPartial {
    double largest;
    double sum;
};

// The numbers are those that `impl Argument for Activation` passes.
enum class Activation : unsigned { linear, relu, tanh, sigmoid };

// The id of an item, in an in-batch loss.
using Item = unsigned long long;

// Whether `value` replaces `largest` in a maximum. A NaN does, so that the check for non-finite
// gradients sees it.
__device__ inline bool beats(float value, float largest) {
    return value > largest || value != value;
}

