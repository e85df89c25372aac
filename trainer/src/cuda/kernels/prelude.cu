// What all kernels share.
//
// A thread gathers what its own results need, in a fixed order, and no two threads write one value.
// There are no atomics and no barriers, so the bits depend on the shapes alone, and the same source
// runs thread by thread on a host. A long sum is cut into chunks, which a later launch adds up.
//
// Matrices lie row by row, and images channel by channel. No buffer has 2^31 values.

#define KERNEL extern "C" __global__ void

// Names the thread's number, and ends the threads that only fill the last block.
#define THREAD(i)                                             \
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i >= threads) return

// Where a result goes. A gradient's first writer overwrites it, so none has to be cleared.
struct Sum {
    float* values;
    bool adds;

    __device__ void put(unsigned i, float value) const {
        values[i] = adds ? values[i] + value : value;
    }
};

struct Entry {
    unsigned column;
    float weight;
};

struct Label {
    float value;
    float weight;
};

struct Moment {
    double largest;
    double sum;
};

enum class Activation : unsigned { linear, relu, tanh, sigmoid };

using Item = unsigned long long;

// A NaN counts as the largest, so that the check on the gradient sees it.
__device__ inline bool beats(float value, float largest) {
    return value > largest || value != value;
}

