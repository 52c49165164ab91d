// Device code on an x86-64 host: a fiber for each lane, one block after another.
//
// Each wave runs alone until it must wait for another, the widest skew that hardware allows, and shared memory starts
// as NaN, so a missing barrier gives a wrong result. ATTN_EMULATOR_REVERSE runs waves and blocks backwards.
// No library header is included, because generated source declares `uint64_t` and its kin itself.

typedef __SIZE_TYPE__ size_t;
extern "C" int dprintf(int, const char *, ...);
extern "C" [[noreturn]] void _exit(int);
extern "C" char *getenv(const char *);

namespace emulator {

constexpr unsigned WAVE = EMULATOR_LANES, MAX_THREADS = 1024, STACK_BYTES = 256 << 10;
constexpr unsigned SHARED_BYTES = EMULATOR_SHARED_BYTES;

struct Dim3 {
  unsigned x, y, z;
};

struct Lane {
  void *stack_pointer;
  Dim3 thread;
};

// A place where threads meet: a barrier, or a wave's next wave-wide operation.
struct Meeting {
  unsigned arrived, round;
  int site;
};

alignas(1024) static char shared[SHARED_BYTES];
// The odd size keeps the lanes' stacks out of each other's cache sets.
alignas(64) static char stacks[MAX_THREADS][STACK_BYTES + 320];
static Lane lanes[MAX_THREADS], *current;
static Meeting waves[MAX_THREADS / WAVE], barriers[16];
static void *scheduler;
static Dim3 block, block_size, grid_size;
// `steps` grows whenever a lane gets anywhere, and `turn` whenever another wave starts to run.
static unsigned shared_bytes, steps, turn, finished;
static void (*kernel)();

[[noreturn]] static void fail(const char *why) {
  dprintf(2, "emulator: %s\n", why);
  _exit(70);
}

__attribute__((naked, noinline)) static void switch_stack(void **save, void *load) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static unsigned thread() { return current - lanes; }
static unsigned lane() { return thread() % WAVE; }

// Runs the other lanes, at least once, until this one is `ready`.
template <class Condition> static void wait_until(Condition ready) {
  Lane *me = current;
  const bool is_last = lane() == WAVE - 1 || thread() == block_size.x - 1;
  steps++;
  do {
    asm volatile("" ::: "memory");
    switch_stack(&me->stack_pointer, is_last ? scheduler : (++current)->stack_pointer);
    asm volatile("" ::: "memory");
  } while (!ready());
}

// Counts this thread in, and says whether it is the last of so many. All must come from one `site`.
static bool arrive(Meeting &meeting, unsigned threads, int site) {
  if (meeting.arrived && meeting.site != site) fail("lanes diverged at a barrier or a wave-wide operation");
  meeting.site = site;
  if (++meeting.arrived < threads) return false;
  meeting.arrived = 0, meeting.round++;
  return true;
}

// Waits for the whole wave, on whose behalf `operation` runs.
__attribute__((noinline)) static void meet_wave(int site, void (*operation)() = nullptr) {
  Meeting &meeting = waves[thread() / WAVE];
  const unsigned round = meeting.round;
  if (arrive(meeting, WAVE, site) && operation) operation();
  wait_until([&] { return meeting.round != round; });
}

// The last wave to come waits for its next turn, like the others.
__attribute__((noinline)) static void barrier(unsigned number, unsigned threads) {
  Meeting &meeting = barriers[number];
  const unsigned round = meeting.round, now = turn;
  arrive(meeting, threads, threads);
  wait_until([&] { return meeting.round != round && turn != now; });
}

static void start_lane() {
  kernel();
  finished++;
  wait_until([] { return false; });
}

static void run_wave(Lane *wave) {
  turn++;
  for (unsigned before = steps - 1; before != steps;) {
    before = steps, current = wave;
    switch_stack(&scheduler, wave->stack_pointer);
  }
}

static void run_block(bool reverse) {
  __builtin_memset(shared, 0xff, shared_bytes);
  for (Meeting &meeting : barriers) meeting = {};
  for (unsigned thread = 0; thread < block_size.x; thread++) {
    // Six saved registers, then the address that `switch_stack` returns to.
    void **frame = (void **)(stacks[thread] + STACK_BYTES) - 8;
    frame[6] = (void *)start_lane;
    lanes[thread] = {frame, {thread, 0, 0}};
  }
  const unsigned count = (block_size.x + WAVE - 1) / WAVE;
  for (finished = 0; finished < block_size.x;) {
    const unsigned before = steps;
    for (unsigned i = 0; i < count; i++) run_wave(lanes + WAVE * (reverse ? count - 1 - i : i));
    if (steps == before) fail("a deadlock: threads wait for others that will never come");
  }
}

static void run_grid(Dim3 grid, unsigned threads, unsigned bytes) {
  if (threads > MAX_THREADS || bytes > SHARED_BYTES) fail("the launch exceeds the device");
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
