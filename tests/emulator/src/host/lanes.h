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

constexpr unsigned WAVE = 64, MAX_THREADS = 1024, STACK_BYTES = 256 << 10, SHARED_BYTES = EMULATOR_LDS_BYTES;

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

} // namespace emulator
