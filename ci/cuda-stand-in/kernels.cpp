// The back end's own kernels, built for the host and run thread by thread.

#include <math.h>

#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "machine.h"

#define __global__
#define __device__

static struct {
    unsigned x;
} blockIdx, blockDim, threadIdx;

using std::min;

static float rsqrtf(float x) { return 1 / sqrtf(x); }

// Made by ci/gpu-stand-in: the kernels' source, and a list of their names.
#include "kernels.inc"

namespace {

template <class Scalar>
void check(CUcontext, Scalar) {}

template <class Value>
void check(CUcontext context, Value* pointer) {
    REQUIRE(!pointer || is_on(context, pointer, sizeof(Value)));
    REQUIRE(reinterpret_cast<uintptr_t>(pointer) % alignof(Value) == 0);
}

void check(CUcontext context, OutputSpan sum) { check(context, sum.values); }

template <class... Arguments, size_t... places>
std::function<void()> grid(void (*kernel)(Arguments...), void** pointers, unsigned blocks,
                           unsigned threads, std::index_sequence<places...>) {
    const std::tuple<Arguments...> arguments{*static_cast<Arguments*>(pointers[places])...};
    return [=, context = current] {
        (check(context, std::get<places>(arguments)), ...);
        blockDim.x = threads;
        // Backwards, so that nothing can count on the order of the threads.
        for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
            for (threadIdx.x = threads; threadIdx.x-- > 0;) std::apply(kernel, arguments);
        }
    };
}

template <class... Arguments>
CUfunc_st function_of(void (*kernel)(Arguments...)) {
    return {[kernel](void** pointers, unsigned blocks, unsigned threads) {
        return grid(kernel, pointers, blocks, threads, std::index_sequence_for<Arguments...>());
    }};
}

}  // namespace

CUfunction find_kernel(const char* name) {
#define NAMED(kernel) {#kernel, function_of(kernel)},
    static std::map<std::string, CUfunc_st> kernels{EACH_KERNEL(NAMED)};
    const auto found = kernels.find(name);
    return found == kernels.end() ? nullptr : &found->second;
}
