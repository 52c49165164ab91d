// HIP device code on an x86-64 host: a fiber for each lane, 64 lanes to a wave, one block after another.
//
// Each wave runs alone up to its next barrier, the widest skew that hardware allows, and shared memory starts
// as NaN, so a missing barrier gives a wrong result. ATTN_EMULATOR_REVERSE runs waves and blocks backwards.
// No library header is included, because generated source declares `uint64_t` and its kin itself.

typedef __SIZE_TYPE__ size_t;
extern "C" int dprintf(int, const char *, ...);
extern "C" [[noreturn]] void _exit(int);
extern "C" char *getenv(const char *);

namespace emulator {

constexpr unsigned WAVE = 64, MAX_THREADS = 1024, STACK_BYTES = 256 << 10, SHARED_BYTES = 160 << 10;

struct Dim3 {
  unsigned x, y, z;
};

// Where a lane is parked. Positive values are the call sites of wave-wide operations.
enum Site { RUNNING = 0, FINISHED = -1, BARRIER = -2 };

struct Lane {
  void *stack_pointer;
  Dim3 thread;
  int site;
};

alignas(1024) static char shared[SHARED_BYTES];
// The odd size keeps the lanes' stacks out of each other's cache sets.
alignas(64) static char stacks[MAX_THREADS][STACK_BYTES + 320];
static Lane lanes[MAX_THREADS], *current;
static void *scheduler;
static Dim3 block, block_size, grid_size;
static unsigned shared_bytes;
static void (*kernel)(), (*wave_operation)();
static void **arguments;

[[noreturn]] static void fail(const char *why) {
  dprintf(2, "emulator: %s\n", why);
  _exit(70);
}

__attribute__((naked, noinline)) static void switch_stack(void **save, void *load) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static unsigned lane() { return (current - lanes) % WAVE; }

// Stops this lane and runs the next. Once the whole wave has stopped, `operation` runs on its behalf.
__attribute__((noinline)) static void park(int site, void (*operation)() = nullptr) {
  Lane *me = current;
  me->site = site;
  wave_operation = operation;
  asm volatile("" ::: "memory");
  switch_stack(&me->stack_pointer, lane() == WAVE - 1 ? scheduler : (++current)->stack_pointer);
  asm volatile("" ::: "memory");
}

static void start_lane() {
  kernel();
  park(FINISHED);
}

// Runs a wave to its next barrier, and says whether it met one.
static bool run_wave(Lane *wave) {
  while (wave->site != FINISHED) {
    current = wave;
    switch_stack(&scheduler, wave->stack_pointer);
    for (unsigned i = 1; i < WAVE; i++)
      if (wave[i].site != wave->site) fail("lanes diverged at a barrier or a wave-wide operation");
    if (wave->site == BARRIER) return true;
    if (wave_operation) wave_operation();
  }
  return false;
}

static void run_block(bool reverse) {
  __builtin_memset(shared, 0xff, shared_bytes);
  for (unsigned thread = 0; thread < block_size.x; thread++) {
    // Six saved registers, then the address that `switch_stack` returns to.
    void **frame = (void **)(stacks[thread] + STACK_BYTES) - 8;
    frame[6] = (void *)start_lane;
    lanes[thread] = {frame, {thread, 0, 0}, RUNNING};
  }
  const unsigned waves = block_size.x / WAVE;
  for (unsigned waiting = waves; waiting;) {
    waiting = 0;
    for (unsigned i = 0; i < waves; i++) waiting += run_wave(lanes + WAVE * (reverse ? waves - 1 - i : i));
    if (waiting % waves) fail("some waves finished while others wait at a barrier");
  }
}

static void run_grid(Dim3 grid, unsigned threads, unsigned bytes) {
  if (threads % WAVE || threads > MAX_THREADS || bytes > SHARED_BYTES) fail("the launch exceeds the device");
  grid_size = grid, block_size = {threads, 1, 1}, shared_bytes = bytes;
  const bool reverse = getenv("ATTN_EMULATOR_REVERSE");
  const unsigned blocks = grid.x * grid.y * grid.z;
  for (unsigned i = 0; i < blocks; i++) {
    const unsigned n = reverse ? blocks - 1 - i : i;
    block = {n % grid.x, n / grid.x % grid.y, n / grid.x / grid.y};
    run_block(reverse);
  }
}

template <class... Parameters> static void call(void (*function)(Parameters...)) {
  void **next = arguments;
  // Braces evaluate from left to right, as a call's arguments need not.
  struct Call {
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  } call{function, *(Parameters *)*next++...};
}

// Wave-wide instructions. Each lane leaves its operands in its slot and finds its result there.

template <class T, int N> using vector = T __attribute__((ext_vector_type(N)));

static struct {
  vector<float, 8> a, b;
  vector<float, 4> sums;
  vector<short, 4> column;
  const short *address;
  unsigned source, word, received;
} slots[WAVE];

static unsigned permute(unsigned byte, unsigned word, int site) {
  slots[lane()].source = byte / 4 % WAVE, slots[lane()].word = word;
  park(site, [] {
    for (auto &slot : slots) slot.received = slots[slot.source].word;
  });
  return slots[lane()].received;
}

static vector<float, 8> widen(vector<_Float16, 8> x) { return __builtin_convertvector(x, vector<float, 8>); }
static vector<float, 8> widen(vector<__bf16, 8> x) {
  return (vector<float, 8>)(__builtin_convertvector((vector<unsigned short, 8>)x, vector<unsigned, 8>) << 16);
}

// Lane l holds row l % 16 of A and column l % 16 of B at depths from 8 * (l / 16), and receives column l % 16
// of the sums at rows from 4 * (l / 16).
static vector<float, 4> mfma_16x16x32(vector<float, 8> a, vector<float, 8> b, vector<float, 4> sums, int site) {
  slots[lane()].a = a, slots[lane()].b = b, slots[lane()].sums = sums;
  park(site, [] {
    for (unsigned l = 0; l < WAVE; l++)
      for (unsigned r = 0; r < 4; r++) {
        vector<float, 8> products = 0;
        for (unsigned deep = 0; deep < WAVE; deep += 16) products += slots[deep + l / 16 * 4 + r].a * slots[deep + l % 16].b;
        for (unsigned e = 0; e < 8; e++) slots[l].sums[r] += products[e];
      }
  });
  return slots[lane()].sums;
}

// Element e of lane l is element l % 4 at the address of lane 16 * (l / 16) + 4 * e + l % 16 / 4.
static vector<short, 4> read_transposed(size_t address, int site) {
  if (address % 8 || address - (size_t)shared > shared_bytes - 8) fail("a transposed read is misaligned or out of range");
  slots[lane()].address = (const short *)address;
  park(site, [] {
    for (unsigned l = 0; l < WAVE; l++)
      for (unsigned e = 0; e < 4; e++) slots[l].column[e] = slots[l / 16 * 16 + 4 * e + l % 16 / 4].address[l % 4];
  });
  return slots[lane()].column;
}

} // namespace emulator

#define EMULATOR_ENTRY(name)                                                                                 \
  extern "C" void emulator_entry(emulator::Dim3 *grid, unsigned threads, unsigned bytes, void **arguments) { \
    emulator::arguments = arguments;                                                                         \
    emulator::kernel = [] { emulator::call(name); };                                                         \
    emulator::run_grid(*grid, threads, bytes);                                                               \
  }

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __launch_bounds__(threads)
#define threadIdx emulator::current->thread
#define blockIdx emulator::block
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
#define __syncthreads() emulator::park(emulator::BARRIER)
#define __threadfence()

#define EMULATOR_SITE (__COUNTER__ + 1)
#define EMULATOR_MFMA(a, b, sums, ...) emulator::mfma_16x16x32(emulator::widen(a), emulator::widen(b), sums, EMULATOR_SITE)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 EMULATOR_MFMA
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 EMULATOR_MFMA
#define __builtin_amdgcn_ds_read_tr16_b64_v4i16(address) emulator::read_transposed((size_t)(address), EMULATOR_SITE)
#define __builtin_amdgcn_ds_bpermute(byte, word) emulator::permute(byte, word, EMULATOR_SITE)
#define __builtin_amdgcn_exp2f __builtin_exp2f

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

static float fabs(float x) { return __builtin_fabsf(x); }
static float exp(float x) { return __builtin_expf(x); }
static float log(float x) { return __builtin_logf(x); }
static float sqrt(float x) { return __builtin_sqrtf(x); }
static float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static float max(float a, float b) { return __builtin_fmaxf(a, b); }
static float min(float a, float b) { return __builtin_fminf(a, b); }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
template <class T> static T min(T a, T b) { return a < b ? a : b; }
