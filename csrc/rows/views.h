// Non-owning views of the tensors that the kernels read and write.
#pragma once

#include <cstdint>

// Always inlined, so that the linker never picks one instruction set's copy for another.
#ifdef __CUDACC__
#define GCDM_INLINE __host__ __device__ __forceinline__
#else
#define GCDM_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define GCDM_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define GCDM_UNROLL
#else
#define GCDM_UNROLL _Pragma("GCC unroll 16")
#endif

namespace gcdm {

// The exits' addresses and weights travel in a kernel's 4 KB of parameters.
inline constexpr int kMaxExits = 128;
// Class indices are carried as floats.
inline constexpr int kMaxClasses = 1 << 24;
inline constexpr int kMaxSamples = 1 << 30;

enum class Dtype : int32_t { kFloat32, kBfloat16, kFloat16 };

GCDM_INLINE int item_size(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// One exit's classes, from one sample on. Strides are in elements.
struct Rows {
  char* data;
  int64_t sample_stride;
  int64_t class_stride;
  Dtype dtype;
};

// Lets the compiler drop the cases of other layouts, for rows known to be plain float32.
GCDM_INLINE Rows as_floats(Rows rows) {
  return {rows.data, rows.sample_stride, 1, Dtype::kFloat32};
}

// A strided [exits, samples, classes] tensor, or an absent one. Strides are in elements.
struct Tensor {
  char* data = nullptr;
  int64_t exit_stride = 0;
  int64_t sample_stride = 0;
  int64_t class_stride = 1;
  Dtype dtype = Dtype::kFloat32;

  GCDM_INLINE explicit operator bool() const { return data != nullptr; }

  GCDM_INLINE Rows rows(int exit, int64_t sample) const {
    const int64_t offset = exit * exit_stride + sample * sample_stride;
    return {data + offset * item_size(dtype), sample_stride, class_stride, dtype};
  }
};

// Every exit's logits, from one tensor or from one each. Sets the shape of a job.
struct Logits {
  int exits;
  int samples;
  int classes;
  Dtype dtype;
  int64_t sample_stride;
  int64_t class_stride;
  char* exit_data[kMaxExits];

  GCDM_INLINE Rows rows(int exit, int64_t sample) const {
    return {exit_data[exit] + sample * sample_stride * item_size(dtype), sample_stride,
            class_stride, dtype};
  }

  // The position in a contiguous [exits, samples] tensor.
  GCDM_INLINE int64_t index(int exit, int64_t sample) const {
    return int64_t{exit} * samples + sample;
  }
};

}  // namespace gcdm
