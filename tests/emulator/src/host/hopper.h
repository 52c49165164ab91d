// The PTX that only sm_90a has.

namespace ptx {

// One kernel runs at a time, on one memory with no caches, and registers are not counted.
static void nothing(...) {}
constexpr auto griddepcontrol_wait = nothing, griddepcontrol_launch_dependents = nothing, fence_acq_rel_gpu = nothing,
               fence_mbarrier_init_release_cluster = nothing, fence_proxy_async_shared_cta = nothing,
               wgmma_fence_sync_aligned = nothing, prefetch_tensormap = nothing,
               createpolicy_fractional_L2_evict_first_b64 = nothing, createpolicy_fractional_L2_evict_normal_b64 = nothing,
               setmaxnreg_inc_sync_aligned_u32 = nothing, setmaxnreg_dec_sync_aligned_u32 = nothing;

// A phase ends when all have arrived, and all the bytes that they expect.
struct Mbarrier {
  b32 parity : 1, arrivals : 15, missing : 16;
  int bytes;

  static Mbarrier &at(b32 address) {
    Mbarrier &barrier = *(Mbarrier *)at_shared(address, 8);
    if (barrier.arrivals > MAX_THREADS) fail("an mbarrier that was never initialised");
    return barrier;
  }

  void count(b32 arrived, int expected) {
    if (arrived > missing) fail("too many arrivals at an mbarrier");
    missing -= arrived, bytes += expected;
    if (!missing && !bytes) parity ^= 1, missing = arrivals;
  }
};

constexpr int _ = 0;
static void mbarrier_init_shared_cta_b64(b32 at, b32 arrivals) { *(Mbarrier *)at_shared(at, 8) = {0, arrivals, arrivals}; }
static void mbarrier_arrive_shared_cta_b64(int, b32 at) { Mbarrier::at(at).count(1, 0); }
static void mbarrier_arrive_expect_tx_shared_cta_b64(int, b32 at, b32 bytes) { Mbarrier::at(at).count(1, bytes); }
static void cp_async_mbarrier_arrive_shared_cta_b64(b32) { cp_async_wait_all(); }

// This returns only once it has succeeded.
__attribute__((noinline)) static void mbarrier_try_wait_parity_shared_cta_b64(pred &done, b32 at, b32 parity) {
  wait_until([&] { return Mbarrier::at(at).parity != parity; });
  done = true;
}

// Within each eight rows of 128 bytes, a row's number is mixed into that of its chunks.
static b32 swizzled(b32 address) { return address ^ (address >> 7 & 7) << 4; }

// As the stand-in driver encodes one. Axes are listed from the innermost, and elements have 16 bits.
struct TensorMap {
  b64 address, shape[4], strides[3], box[4];
};

// Its boxes are one slice of the two outer axes. What lies outside the tensor arrives as zeros.
static void cp_async_bulk_tensor_4d_shared_cluster_global_mbarrier_complete_tx_bytes_L2_cache_hint(
    b32 to, b64 encoded, Four<const b32> at, b32 barrier, b64) {
  const TensorMap &map = *(TensorMap *)encoded;
  if (to % 128 || at.a % 8 || map.box[0] != 64 || map.box[2] * map.box[3] != 1) fail("a box that is misaligned, or not modelled");
  for (b32 row = 0; row < map.box[1]; row++) {
    const b32 slot = at.b + row;
    const bool exists = slot < map.shape[1] && at.c < map.shape[2] && at.d < map.shape[3];
    const b16 *from = (b16 *)(map.address + slot * map.strides[0] + at.c * map.strides[1] + at.d * map.strides[2]);
    for (b32 column = 0; column < 64; column++)
      *(b16 *)at_shared(swizzled(to + 128 * row + 2 * column), 2) = exists && at.a + column < map.shape[0] ? from[at.a + column] : 0;
  }
  Mbarrier::at(barrier).count(0, -128 * map.box[1]);
}

// A tile in shared memory, with the 128-byte swizzle.
struct Descriptor {
  b64 start : 14, : 2, panel_step : 14, : 2, eight_rows_step : 14, : 16, swizzle : 2;

  const char *at(b32 row, b32 byte, size_t bytes) const {
    if (swizzle != 1) fail("a swizzle that is not modelled");
    return at_shared(swizzled(16 * (start + byte / 128 * panel_step + row / 8 * eight_rows_step) + row % 8 * 128 + byte % 128), bytes);
  }

  Line row(b32 n) const {
    Line line;
    for (b32 half = 0; half < 2; half++) __builtin_memcpy(line.bytes + 16 * half, at(n, 16 * half, 16), 16);
    return line;
  }

  Line column(b32 n) const {
    Line line;
    for (b32 k = 0; k < 16; k++) line.halves[k] = *(b16 *)at(k, 2 * n, 2);
    return line;
  }
};

// A product is made as late as it may be: at the wait that covers it, after the other warps have had a turn. So it
// sees a tile that was given back too soon, and sums that are read too soon lack it.
struct Product {
  Numbers (*decode)(const Line &);
  float *sums[WAVE];
  Line rows[16];
  b64 a, b;
  b32 columns;
  bool adds, is_transposed;

  void make(b32 first_row) {
    const auto tile_a = __builtin_bit_cast(Descriptor, a), tile_b = __builtin_bit_cast(Descriptor, b);
    Numbers numbers[16];
    for (b32 row = 0; row < 16; row++) numbers[row] = decode(a ? tile_a.row(first_row + row) : rows[row]);
    if (!adds)
      for (float *own : sums) __builtin_memset(own, 0, columns / 2 * sizeof *own);
    for (b32 n = 0; n < columns; n++) add_column(sums, numbers, decode(is_transposed ? tile_b.column(n) : tile_b.row(n)), n);
  }
};

static struct Products {
  static constexpr unsigned MOST = 128;
  Product queue[MOST];
  unsigned issued[WAVE], made, pending;
  Groups groups[WAVE];
} products[MAX_THREADS / WAVE];

static Product &issue(Numbers (*decode)(const Line &), b32 columns, float &sums, b64 a, b64 b, bool adds, bool is_transposed) {
  Products &all = products[thread() / WAVE];
  if (all.issued[lane()] - all.made == Products::MOST) fail("too many products in flight");
  Product &product = all.queue[all.issued[lane()]++ % Products::MOST];
  product.decode = decode, product.columns = columns, product.sums[lane()] = &sums, product.a = a, product.b = b;
  product.adds = adds, product.is_transposed = is_transposed;
  return product;
}

// `sums` is the first of its registers. Neither operand is negated, and A is never transposed.
__attribute__((noinline)) static void wgmma(Numbers (*decode)(const Line &), b32 columns, float &sums, b64 a, b64 b, bool adds,
                                            int, int, int = 0, bool is_transposed = false) {
  issue(decode, columns, sums, a, b, adds, is_transposed);
}
__attribute__((noinline)) static void wgmma(Numbers (*decode)(const Line &), b32 columns, float &sums, Four<const b32> a, b64 b,
                                            bool adds, int, int, bool is_transposed = false) {
  gather_rows(issue(decode, columns, sums, 0, b, adds, is_transposed).rows, lane(), {a.a, a.b, a.c, a.d});
}

static void wgmma_commit_group_sync_aligned() {
  Products &all = products[thread() / WAVE];
  all.groups[lane()].commit(all.issued[lane()]);
}

__attribute__((noinline)) static void wgmma_wait_group_sync_aligned(b32 pending, int site = __builtin_LINE()) {
  const unsigned now = turn;
  wait_until([&] { return turn != now; });
  products[thread() / WAVE].pending = pending;
  meet_wave(site, [] {
    Products &all = products[thread() / WAVE];
    while (all.issued[0] - all.made > all.groups[0].left(all.issued[0], all.pending))
      all.queue[all.made++ % Products::MOST].make(thread() / WAVE % 4 * 16);
  });
}

} // namespace ptx
