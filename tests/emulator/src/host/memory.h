// Checked memory. The translation makes each buffer parameter a `Slice`, and sends each subscript of an array, in
// shared memory or in registers, through `inside`.

namespace emulator {

static size_t inside(size_t index, size_t length, const char *what) {
  if (index >= length) dprintf(2, "emulator: element %zu of %zu\n", index, length), fail(what);
  return index;
}

template <class T> struct Slice {
  T *data;
  size_t length;
  T &operator[](size_t index) const { return data[inside(index, length, "an access outside a buffer")]; }
  T *operator+(size_t index) const { return &(*this)[index]; }
  // For an address that is checked only if it is used.
  T *operator+() const { return data; }
};

static struct {
  size_t start, bytes;
} buffers[64];
static unsigned buffer_count;

static char *in_buffer(size_t address, size_t bytes) {
  if (address % bytes) fail("a misaligned access to a buffer");
  for (unsigned n = 0; n < buffer_count; n++)
    if (address >= buffers[n].start && address + bytes <= buffers[n].start + buffers[n].bytes) return (char *)address;
  fail("an access outside a buffer");
}

static char *in_shared(size_t offset, size_t bytes) {
  if (offset % bytes || offset > shared_bytes - bytes) fail("an access outside shared memory, or misaligned");
  return shared + offset;
}

// A lane's copies to shared memory land in order and as late as they may: at a wait that covers them, never at a
// barrier. Until then their destination holds NaN.
static struct Copies {
  static constexpr unsigned MOST = 256;
  struct {
    char *to, data[16];
    unsigned bytes;
  } queue[MOST];
  unsigned issued, landed;

  void start(char *to, const void *from, unsigned bytes) {
    if (issued - landed == MOST) fail("too many copies in flight");
    auto &copy = queue[issued++ % MOST];
    copy.to = to, copy.bytes = bytes;
    __builtin_memcpy(copy.data, from, bytes);
    __builtin_memset(to, 0xff, bytes);
  }

  void land(unsigned pending) {
    for (; issued - landed > pending; landed++) {
      auto &copy = queue[landed % MOST];
      __builtin_memcpy(copy.to, copy.data, copy.bytes);
    }
  }
} copies[MAX_THREADS];

} // namespace emulator
