// A stand-in for NVIDIA's driver, cuBLAS and cuDNN, for tests on hosts without a GPU.
//
// It checks that the back end uses them as their documentation says, and computes on the host. It
// says nothing about speed, or about the bits of the real libraries. It is strict where they forgive:
// - A stream's work runs only once something waits for it, so a missing wait reads stale values.
// - Fresh memory holds NaN in its first 4 MiB, and ends at a page that cannot be touched.
// - A call that breaks a rule ends the process with a line that names the rule.
//
// These variables give it other properties, or faults:
//   STAND_IN_GPUS          the number of GPUs (2)
//   STAND_IN_MEMORY_MIB    the memory of each (4096)
//   STAND_IN_SMS           the multiprocessors of each (132)
//   STAND_IN_DRIVER        the driver's major version of CUDA (13)
//   STAND_IN_CUDNN_CUDA    cuDNN's major version of CUDA (13)
//   STAND_IN_CUDNN_MINOR   cuDNN's minor version (19)
//   STAND_IN_LAUNCHES      the number of kernels after which the GPUs fail
//   STAND_IN_FAILURE       the status with which they then fail
//   STAND_IN_HANGS         the name of a function that never returns
//   STAND_IN_PINNING       0 refuses to pin the caller's memory
//   STAND_IN_PEER_FAULT    1 makes direct copies between GPUs deliver zeros, and 2 all of them
//   STAND_IN_REFUSED       a mask of the convolution methods that cuDNN refuses
//   STAND_IN_REFUSAL       the status of that refusal (3000)
//   STAND_IN_REFUSES_LATE  1 names a workspace for those methods, and refuses only to run them
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>

struct CUctx_st {
    size_t used_bytes;
};

struct CUstream_st {
    CUcontext context;
    std::deque<std::function<void()>> queued;
    uint64_t done = 0;
    bool is_destroyed = false;
};

struct CUfunc_st {
    // Reads the arguments, and gives the work of so many blocks of so many threads.
    std::function<std::function<void()>(void** arguments, unsigned blocks, unsigned threads)> bind;
};

inline long setting(const char* name, long usual) {
    const char* text = std::getenv(name);
    return text ? std::atol(text) : usual;
}

inline std::mutex machine;
inline thread_local CUcontext current;

void hang_if_chosen(const char* function);
[[noreturn]] void broken(const char* function, const char* rule);
#define REQUIRE(rule) ((rule) ? void() : broken(__func__, #rule))
// Begins every call that needs a context.
#define ENTER()                         \
    hang_if_chosen(__func__);           \
    std::lock_guard entered(machine);   \
    REQUIRE(current != nullptr)

// Whether these bytes lie in one allocation of that GPU.
bool is_on(CUcontext context, const void* start, size_t bytes);
// The stream must be one of the current context's, and not the default one.
void enqueue(CUstream stream, std::function<void()> work);
CUfunction find_kernel(const char* name);

// What the tensor cores keep of a factor. They may cut the rest off, which is the worse way.
inline float to_tf32(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    bits &= ~0x1fffu;
    std::memcpy(&value, &bits, sizeof bits);
    return value;
}

// As both libraries do it: with a beta of zero, the old value is not read.
inline void blend(float& target, float alpha, float value, float beta) {
    target = beta == 0 ? alpha * value : alpha * value + beta * target;
}
