// The few names of HIPRTC's built-in header that the kernels use, on clang's own builtins, so that they
// compile for the chip without ROCm.

typedef __SIZE_TYPE__ size_t;
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(n) __attribute__((amdgpu_flat_work_group_size(1, n)))
#define INLINE static __device__ __attribute__((always_inline)) inline

struct Dim3 {
  unsigned x, y, z;
};
#define AXES(name) Dim3{name##_x(), name##_y(), name##_z()}
#define threadIdx AXES(__builtin_amdgcn_workitem_id)
#define blockIdx AXES(__builtin_amdgcn_workgroup_id)
#define blockDim AXES(__builtin_amdgcn_workgroup_size)
#define gridDim Dim3{__builtin_amdgcn_grid_size_x() / blockDim.x, __builtin_amdgcn_grid_size_y() / blockDim.y, 1}

INLINE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
INLINE void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

#define ATOMIC(name, builtin)                                                                                \
  INLINE unsigned name(unsigned *at, unsigned x) { return builtin(at, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
ATOMIC(atomicAdd, __hip_atomic_fetch_add)
ATOMIC(atomicAnd, __hip_atomic_fetch_and)
ATOMIC(atomicOr, __hip_atomic_fetch_or)
ATOMIC(atomicExch, __hip_atomic_exchange)

INLINE unsigned __popc(unsigned x) { return __builtin_popcount(x); }
INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
INLINE int abs(int x) { return __builtin_abs(x); }
INLINE float fabs(float x) { return __builtin_fabsf(x); }
INLINE float exp(float x) { return __builtin_expf(x); }
INLINE float log(float x) { return __builtin_logf(x); }
INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE float max(float a, float b) { return __builtin_fmaxf(a, b); }
INLINE float min(float a, float b) { return __builtin_fminf(a, b); }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
