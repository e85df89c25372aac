// Cross-correlation of packed NCHW tensors, and its two gradients, straight from their definition.
// Only the algorithms that cuDNN documents as deterministic are accepted.

#include <algorithm>
#include <vector>

#include "libraries.h"

struct Shape {
    int n, c, h, w;

    size_t len() const { return size_t(n) * c * h * w; }
    size_t at(int in, int ic, int ih, int iw) const { return ((size_t(in) * c + ic) * h + ih) * w + iw; }
};

struct cudnnContext : Handle {};
struct cudnnTensorStruct : Shape {};
struct cudnnFilterStruct : Shape {};
struct cudnnConvolutionStruct {
    int pad_h, pad_w, stride_h, stride_w;
    bool uses_tf32 = true;
};

namespace {

// The numbers are the bits of STAND_IN_REFUSED.
enum class Method { product, fourier, winograd, tiled_fourier, plain_product };
// Which of the three tensors is computed from the other two.
enum Role { input, filters, output };

// `known` lists the algorithms in the order of `Method`.
template <class Algorithm>
Method method_of(Algorithm algorithm, std::vector<Algorithm> known) {
    const auto found = std::find(known.begin(), known.end(), algorithm);
    REQUIRE(found != known.end());
    return Method(found - known.begin());
}

Method method_of(cudnnConvolutionFwdAlgo_t algorithm) {
    return method_of(algorithm, {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, CUDNN_CONVOLUTION_FWD_ALGO_FFT,
                                 CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED, CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING,
                                 CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM});
}

Method method_of(cudnnConvolutionBwdDataAlgo_t algorithm) {
    return method_of(algorithm, {CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT,
                                 CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED,
                                 CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING});
}

Method method_of(cudnnConvolutionBwdFilterAlgo_t algorithm) {
    return method_of(algorithm, {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT,
                                 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED,
                                 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING});
}

struct Problem {
    Shape x, w, y;
    cudnnConvolutionStruct geometry;
    Method method;

    // The status that the variables choose for this method.
    cudnnStatus_t chosen_status() const {
        if (!(setting("STAND_IN_REFUSED", 0) >> int(method) & 1)) return CUDNN_STATUS_SUCCESS;
        return cudnnStatus_t(setting("STAND_IN_REFUSAL", CUDNN_STATUS_NOT_SUPPORTED));
    }

    // Unlike cuDNN, it refuses the Fourier method for under three images, so that tests meet a refusal.
    cudnnStatus_t workspace(size_t* bytes) const {
        REQUIRE(x.n == y.n && x.c == w.c && y.c == w.n);
        REQUIRE(y.h == 1 + (x.h + 2 * geometry.pad_h - w.h) / geometry.stride_h);
        REQUIRE(y.w == 1 + (x.w + 2 * geometry.pad_w - w.w) / geometry.stride_w);
        if (chosen_status() && !setting("STAND_IN_REFUSES_LATE", 0)) return chosen_status();
        const bool is_dense = geometry.stride_h == 1 && geometry.stride_w == 1;
        const bool is_supported = method == Method::product || method == Method::plain_product ||
                                  (method == Method::tiled_fourier && is_dense) ||
                                  (method == Method::fourier && is_dense && x.n > 2) ||
                                  (method == Method::winograd && is_dense && (w.h == 3 || w.h == 5));
        *bytes = w.h == 1 ? 0 : y.len() + 3 + 1000 * int(method);
        return is_supported ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
    }

    // Shows `visit` the places in x, w and y of every product in the sum.
    template <class Visit>
    void each_term(Visit visit) const {
        for (int n = 0; n < y.n; ++n)
            for (int k = 0; k < y.c; ++k)
                for (int p = 0; p < y.h; ++p)
                    for (int q = 0; q < y.w; ++q)
                        for (int r = 0; r < w.h; ++r)
                            for (int s = 0; s < w.w; ++s) {
                                const int row = p * geometry.stride_h - geometry.pad_h + r;
                                const int column = q * geometry.stride_w - geometry.pad_w + s;
                                if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
                                for (int c = 0; c < x.c; ++c)
                                    visit(x.at(n, c, row, column), w.at(k, c, r, s), y.at(n, k, p, q));
                            }
    }

    template <Role result>
    cudnnStatus_t solve(cudnnHandle_t handle, const void* xs, const void* ws, const void* ys,
                        const void* alpha, const void* beta, void* space, size_t space_bytes) const {
        ENTER();
        size_t needed = 0;
        REQUIRE(workspace(&needed) == CUDNN_STATUS_SUCCESS && space_bytes == needed);
        if (chosen_status()) return chosen_status();
        handle->run([=, *this, context = current, alpha = *static_cast<const float*>(alpha),
                     beta = *static_cast<const float*>(beta)] {
            const void* tensors[] = {xs, ws, ys};
            const size_t lens[] = {x.len(), w.len(), y.len()};
            for (int role : {input, filters, output}) REQUIRE(is_on(context, tensors[role], 4 * lens[role]));
            REQUIRE(needed == 0 || is_on(context, space, needed));
            const auto factor = [&](int role, size_t place) {
                const float value = static_cast<const float*>(tensors[role])[place];
                return geometry.uses_tf32 ? to_tf32(value) : value;
            };
            std::vector<float> sums(lens[result]);
            each_term([&](size_t in_x, size_t in_w, size_t in_y) {
                const size_t places[] = {in_x, in_w, in_y};
                constexpr int left = (result + 1) % 3, right = (result + 2) % 3;
                sums[places[result]] += factor(left, places[left]) * factor(right, places[right]);
            });
            float* target = static_cast<float*>(const_cast<void*>(tensors[result]));
            for (size_t place = 0; place < sums.size(); ++place) blend(target[place], alpha, sums[place], beta);
        });
        return CUDNN_STATUS_SUCCESS;
    }
};

template <class Object>
cudnnStatus_t create(Object** object) {
    *object = new Object();
    return CUDNN_STATUS_SUCCESS;
}

template <class Object>
cudnnStatus_t destroy(Object* object) {
    delete object;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t describe(Shape& target, cudnnTensorFormat_t format, cudnnDataType_t type, Shape shape) {
    REQUIRE(format == CUDNN_TENSOR_NCHW && type == CUDNN_DATA_FLOAT);
    REQUIRE(shape.n > 0 && shape.c > 0 && shape.h > 0 && shape.w > 0);
    target = shape;
    return CUDNN_STATUS_SUCCESS;
}

using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Geometry = cudnnConvolutionDescriptor_t;

}  // namespace

extern "C" {

cudnnStatus_t cudnnGetProperty(libraryPropertyType property, int* value) {
    *value = property == MAJOR_VERSION ? 9 : property == MINOR_VERSION ? setting("STAND_IN_CUDNN_MINOR", 19) : 0;
    return CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetCudartVersion() { return 1000 * setting("STAND_IN_CUDNN_CUDA", CUDA_VERSION / 1000); }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return create(handle); }
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return destroy(handle); }
cudnnStatus_t cudnnCreateTensorDescriptor(Tensor* tensor) { return create(tensor); }
cudnnStatus_t cudnnDestroyTensorDescriptor(Tensor tensor) { return destroy(tensor); }
cudnnStatus_t cudnnCreateFilterDescriptor(Filter* filter) { return create(filter); }
cudnnStatus_t cudnnDestroyFilterDescriptor(Filter filter) { return destroy(filter); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(Geometry* geometry) { return create(geometry); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(Geometry geometry) { return destroy(geometry); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensor4dDescriptor(Tensor tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
    return describe(*tensor, format, type, {n, c, h, w});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(Filter filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
    return describe(*filter, format, type, {k, c, h, w});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(Geometry geometry, int pad_h, int pad_w, int u, int v,
                                              int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t mode, cudnnDataType_t type) {
    REQUIRE(pad_h >= 0 && pad_w >= 0 && u > 0 && v > 0 && dilation_h == 1 && dilation_w == 1);
    REQUIRE(mode == CUDNN_CROSS_CORRELATION && type == CUDNN_DATA_FLOAT);
    *geometry = {pad_h, pad_w, u, v};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(Geometry geometry, cudnnMathType_t math) {
    REQUIRE(math == CUDNN_DEFAULT_MATH || math == CUDNN_FMA_MATH);
    geometry->uses_tf32 = math == CUDNN_DEFAULT_MATH;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, Tensor x, Filter w, Geometry geometry,
                                                      Tensor y, cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* bytes) {
    return Problem{*x, *w, *y, *geometry, method_of(algorithm)}.workspace(bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t, Filter w, Tensor dy,
                                                           Geometry geometry, Tensor dx,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm,
                                                           size_t* bytes) {
    return Problem{*dx, *w, *dy, *geometry, method_of(algorithm)}.workspace(bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t, Tensor x, Tensor dy,
                                                             Geometry geometry, Filter dw,
                                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                                             size_t* bytes) {
    return Problem{*x, *dw, *dy, *geometry, method_of(algorithm)}.workspace(bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, Tensor x, const void* xs,
                                      Filter w, const void* ws, Geometry geometry,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* space, size_t bytes,
                                      const void* beta, Tensor y, void* ys) {
    const Problem problem{*x, *w, *y, *geometry, method_of(algorithm)};
    return problem.solve<output>(handle, xs, ws, ys, alpha, beta, space, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, Filter w,
                                           const void* ws, Tensor dy, const void* dys, Geometry geometry,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* space,
                                           size_t bytes, const void* beta, Tensor dx, void* dxs) {
    const Problem problem{*dx, *w, *dy, *geometry, method_of(algorithm)};
    return problem.solve<input>(handle, dxs, ws, dys, alpha, beta, space, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, Tensor x,
                                             const void* xs, Tensor dy, const void* dys, Geometry geometry,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm, void* space,
                                             size_t bytes, const void* beta, Filter dw, void* dws) {
    const Problem problem{*x, *dw, *dy, *geometry, method_of(algorithm)};
    return problem.solve<filters>(handle, xs, dws, dys, alpha, beta, space, bytes);
}

}  // extern "C"
