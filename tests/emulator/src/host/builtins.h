// The names that HIPRTC and NVRTC give every program.

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __launch_bounds__(threads)
#define threadIdx emulator::current->thread
#define blockIdx emulator::block
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
#define __syncthreads() emulator::barrier(0, blockDim.x)
#define __threadfence()

// One lane runs at a time, so every read-modify-write is atomic.
#define EMULATOR_ATOMIC(name, update)                                                                        \
  static unsigned name(unsigned *at, unsigned x) {                                                           \
    const unsigned old = *at;                                                                                \
    return *at = (update), old;                                                                              \
  }
EMULATOR_ATOMIC(atomicAdd, old + x)
EMULATOR_ATOMIC(atomicAnd, old & x)
EMULATOR_ATOMIC(atomicOr, old | x)
EMULATOR_ATOMIC(atomicExch, x)

static unsigned __popc(unsigned x) { return __builtin_popcount(x); }
static int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static int abs(int x) { return __builtin_abs(x); }
static float fabs(float x) { return __builtin_fabsf(x); }
static float exp(float x) { return __builtin_expf(x); }
static float log(float x) { return __builtin_logf(x); }
static float sqrt(float x) { return __builtin_sqrtf(x); }
static float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static float max(float a, float b) { return __builtin_fmaxf(a, b); }
static float min(float a, float b) { return __builtin_fminf(a, b); }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
template <class T> static T min(T a, T b) { return a < b ? a : b; }
