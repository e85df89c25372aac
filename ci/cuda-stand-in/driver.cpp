// The driver's devices, memory, streams and events. cuda.h checks every signature.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <utility>

#include "machine.h"

// A place in a stream. It is reached once the stream has done so much.
struct CUevent_st {
    CUcontext context;
    CUstream stream = nullptr;
    uint64_t place = 0;
};

struct CUmod_st {
    CUcontext context;
};

namespace {

struct Region {
    size_t bytes;
    CUcontext context;
};
using Regions = std::map<uintptr_t, Region>;

const size_t page = sysconf(_SC_PAGESIZE);
const int gpus = setting("STAND_IN_GPUS", 2);
const size_t memory = setting("STAND_IN_MEMORY_MIB", 4096) << 20;
long launches_left = setting("STAND_IN_LAUNCHES", -1);
bool is_initialized;
bool has_peer_access[16][16];
CUctx_st contexts[16];
// Never destroyed, since other threads may outlive `exit`.
auto &on_devices = *new Regions, &pinned = *new Regions;
auto& streams = *new std::deque<CUstream_st>;

const Region* region_of(const Regions& regions, const void* pointer, size_t bytes) {
    const auto start = reinterpret_cast<uintptr_t>(pointer);
    auto found = regions.upper_bound(start);
    if (found == regions.begin()) return nullptr;
    --found;
    return start + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

size_t in_pages(size_t bytes) { return (bytes + page - 1) / page * page; }

uintptr_t allocate(Regions& regions, size_t bytes) {
    REQUIRE(bytes > 0);
    const int access = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char* mapping = static_cast<char*>(mmap(nullptr, in_pages(bytes) + page, access, flags, -1, 0));
    REQUIRE(mapping != MAP_FAILED);
    char* end = mapping + in_pages(bytes);
    REQUIRE(mprotect(end, page, PROT_NONE) == 0);
    // The host may count on an aligned start, and a kernel on nothing past the end.
    char* start = &regions == &pinned ? mapping : end - bytes;
    // Only cuBLAS's workspace is larger in the tests, and touching it would take most of their time.
    std::memset(mapping, 0xff, std::min(in_pages(bytes), size_t{4} << 20));
    regions[reinterpret_cast<uintptr_t>(start)] = {bytes, current};
    return reinterpret_cast<uintptr_t>(start);
}

size_t release(Regions& regions, uintptr_t start) {
    const auto found = regions.extract(start);
    REQUIRE(!found.empty() && found.mapped().context == current);
    const size_t bytes = found.mapped().bytes;
    munmap(reinterpret_cast<void*>(start / page * page), in_pages(bytes) + page);
    return bytes;
}

void run_to(CUstream stream, uint64_t place) {
    while (stream && stream->done < place) {
        const auto work = std::move(stream->queued.front());
        stream->queued.pop_front();
        work();
        ++stream->done;
    }
}

uint64_t end_of(CUstream stream) { return stream->done + stream->queued.size(); }

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

// A null context stands for the host, whose memory must be pinned for a copy not to block.
CUresult copy(void* to, CUcontext at, const void* from, CUcontext of, size_t bytes, CUstream stream) {
    const auto is_valid = [bytes](const void* start, CUcontext context) {
        return context ? is_on(context, start, bytes) : region_of(pinned, start, bytes) != nullptr;
    };
    enqueue(stream, [=] {
        REQUIRE(bytes > 0 && is_valid(to, at) && is_valid(from, of));
        std::memcpy(to, from, bytes);
    });
    return CUDA_SUCCESS;
}

CUresult health() {
    if (launches_left != 0) return CUDA_SUCCESS;
    return CUresult(setting("STAND_IN_FAILURE", CUDA_ERROR_LAUNCH_FAILED));
}

}  // namespace

void hang_if_chosen(const char* function) {
    static const char* chosen = std::getenv("STAND_IN_HANGS");
    while (chosen && std::strcmp(chosen, function) == 0) pause();
}

void broken(const char* function, const char* rule) {
    std::fprintf(stderr, "CUDA stand-in: %s needs %s\n", function, rule);
    std::abort();
}

bool is_on(CUcontext context, const void* start, size_t bytes) {
    const Region* region = region_of(on_devices, start, bytes);
    return region && region->context == context;
}

void enqueue(CUstream stream, std::function<void()> work) {
    REQUIRE(stream && !stream->is_destroyed && stream->context == current);
    stream->queued.push_back(std::move(work));
}

CUresult cuInit(unsigned flags) {
    hang_if_chosen(__func__);
    REQUIRE(flags == 0 && gpus <= 16);
    std::lock_guard entered(machine);
    is_initialized = gpus > 0;
    return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
    *version = 1000 * setting("STAND_IN_DRIVER", CUDA_VERSION / 1000);
    return CUDA_SUCCESS;
}

// NVRTC asks any driver that it finds for a cache of compiled code.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
    *table = nullptr;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = error == CUDA_ERROR_NO_DEVICE       ? "no CUDA-capable device is detected"
            : error == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure"
                                                : nullptr;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
    REQUIRE(is_initialized);
    *count = gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    REQUIRE(is_initialized && 0 <= ordinal && ordinal < gpus);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice) {
    std::snprintf(name, len, "a stand-in, which is no GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) {
        *value = setting("STAND_IN_SMS", 132);
        return CUDA_SUCCESS;
    }
    const bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    *value = is_major ? 9 : 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
    *can = device != peer;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER();
    REQUIRE(peer != current && flags == 0);
    const bool was = std::exchange(has_peer_access[current - contexts][peer - contexts], true);
    return was ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    ENTER();
    const bool was = std::exchange(has_peer_access[current - contexts][peer - contexts], false);
    return was ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
}

CUresult cuCtxSynchronize() {
    ENTER();
    for (auto& stream : streams) {
        if (stream.context == current) run_to(&stream, end_of(&stream));
    }
    return health();
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    ENTER();
    if (current->used_bytes + bytes > memory) return CUDA_ERROR_OUT_OF_MEMORY;
    current->used_bytes += bytes;
    *address = allocate(on_devices, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER();
    current->used_bytes -= release(on_devices, address);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    ENTER();
    *free = memory - current->used_bytes;
    *total = memory;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned flags) {
    ENTER();
    REQUIRE(flags == CU_MEMHOSTALLOC_PORTABLE);
    *start = pointer(allocate(pinned, bytes));
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
    ENTER();
    release(pinned, reinterpret_cast<uintptr_t>(start));
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* start, size_t bytes, unsigned flags) {
    ENTER();
    const auto first = reinterpret_cast<uintptr_t>(start);
    REQUIRE(flags == CU_MEMHOSTREGISTER_PORTABLE && first % page == 0 && bytes % page == 0);
    REQUIRE(!region_of(pinned, start, 1) && pinned.lower_bound(first) == pinned.lower_bound(first + bytes));
    if (!setting("STAND_IN_PINNING", 1)) return CUDA_ERROR_NOT_SUPPORTED;
    pinned[first] = {bytes, current};
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
    ENTER();
    REQUIRE(pinned.erase(reinterpret_cast<uintptr_t>(start)) == 1);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    ENTER();
    return copy(pointer(to), current, from, nullptr, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER();
    return copy(to, nullptr, pointer(from), current, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER();
    return copy(pointer(to), current, pointer(from), current, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext at, CUdeviceptr from, CUcontext of,
                           size_t bytes, CUstream stream) {
    ENTER();
    copy(pointer(to), at, pointer(from), of, bytes, stream);
    const bool is_direct = has_peer_access[at - contexts][of - contexts];
    if (setting("STAND_IN_PEER_FAULT", 0) >= (is_direct ? 1 : 2)) {
        enqueue(stream, [=] { std::memset(pointer(to), 0, bytes); });
    }
    return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
    ENTER();
    enqueue(stream, [=] {
        REQUIRE(is_on(stream->context, pointer(to), 4 * count));
        std::fill_n(static_cast<unsigned*>(pointer(to)), count, word);
    });
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    ENTER();
    REQUIRE(flags == CU_STREAM_NON_BLOCKING);
    *stream = &streams.emplace_back();
    (*stream)->context = current;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER();
    REQUIRE(stream->queued.empty() && !std::exchange(stream->is_destroyed, true));
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0);
    enqueue(stream, [mark = *event] { run_to(mark.stream, mark.place); });
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
    ENTER();
    *event = new CUevent_st{current};
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER();
    REQUIRE(event->context == stream->context);
    *event = {event->context, stream, end_of(stream)};
    return CUDA_SUCCESS;
}

// Only what the event needs is run.
CUresult cuEventSynchronize(CUevent event) {
    ENTER();
    run_to(event->stream, event->place);
    return health();
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

// The image is real machine code from NVRTC. What runs is the same source, built for the host.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ENTER();
    REQUIRE(std::memcmp(image, "\177ELF", 4) == 0);
    *module = new CUmod_st{current};
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    REQUIRE(module->context == current);
    delete module;
    return CUDA_SUCCESS;
}

// A function's handle holds its context, since it cannot be launched in another.
struct Loaded : CUfunc_st {
    CUcontext context;
};

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    const CUfunction kernel = find_kernel(name);
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    *function = new Loaded{*kernel, module->context};
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
    ENTER();
    REQUIRE(static_cast<Loaded*>(function)->context == current);
    REQUIRE(grid_x > 0 && grid_x < 1u << 31 && grid_y == 1 && grid_z == 1);
    REQUIRE(block_x > 0 && block_x <= 1024 && block_y == 1 && block_z == 1);
    REQUIRE(shared_bytes == 0 && !extra);
    enqueue(stream, function->bind(arguments, grid_x, block_x));
    launches_left -= launches_left > 0;
    return CUDA_SUCCESS;
}
