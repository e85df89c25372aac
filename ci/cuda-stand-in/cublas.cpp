// C = alpha op(A) op(B) + beta C, with matrices that lie column by column.

#include <vector>

#include "libraries.h"

struct cublasContext : Handle {
    bool uses_tf32 = false, has_workspace = false;
};

namespace {

// Gives op(values), which has these rows and columns, column by column.
std::vector<float> operand(const cublasContext& handle, const float* values, int stride,
                           cublasOperation_t operation, size_t rows, size_t columns) {
    REQUIRE(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T);
    const size_t down = operation == CUBLAS_OP_N ? 1 : stride, across = operation == CUBLAS_OP_N ? stride : 1;
    REQUIRE(stride >= int(operation == CUBLAS_OP_N ? rows : columns));
    REQUIRE(is_on(handle.context, values, 4 * ((rows - 1) * down + (columns - 1) * across + 1)));
    std::vector<float> packed(rows * columns);
    for (size_t column = 0; column < columns; ++column) {
        for (size_t row = 0; row < rows; ++row) {
            const float value = values[row * down + column * across];
            packed[column * rows + row] = handle.uses_tf32 ? to_tf32(value) : value;
        }
    }
    return packed;
}

}  // namespace

extern "C" {

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
    *value = property == MAJOR_VERSION ? CUDA_VERSION / 1000 : 0;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
    ENTER();
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    REQUIRE(handle->context == current && !handle->stream->is_destroyed);
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    handle->has_workspace = false;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    REQUIRE(mode == CUBLAS_DEFAULT_MATH || mode == CUBLAS_TF32_TENSOR_OP_MATH);
    handle->uses_tf32 = mode == CUBLAS_TF32_TENSOR_OP_MATH;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
    ENTER();
    REQUIRE(is_on(handle->context, workspace, bytes) && reinterpret_cast<uintptr_t>(workspace) % 256 == 0);
    handle->has_workspace = true;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                              int m, int n, int k, const float* alpha, const float* a, int lda,
                              const float* b, int ldb, const float* beta, float* c, int ldc) {
    ENTER();
    REQUIRE(handle->has_workspace && m > 0 && n > 0 && k > 0 && ldc >= m);
    handle->run([=, handle = *handle, alpha = *alpha, beta = *beta] {
        const auto left = operand(handle, a, lda, of_a, m, k), right = operand(handle, b, ldb, of_b, k, n);
        REQUIRE(is_on(handle.context, c, 4 * (size_t(n - 1) * ldc + m)));
        for (size_t column = 0; column < size_t(n); ++column) {
            std::vector<float> sums(m);
            for (size_t depth = 0; depth < size_t(k); ++depth) {
                const float factor = right[column * k + depth];
                for (int row = 0; row < m; ++row) sums[row] += left[depth * m + row] * factor;
            }
            for (int row = 0; row < m; ++row) blend(c[column * ldc + row], alpha, sums[row], beta);
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
