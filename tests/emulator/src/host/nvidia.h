// The PTX of every NVIDIA chip from sm_80. An instruction is the function of its name, with `_` for each dot; what
// is not declared does not compile.

namespace ptx {

using namespace emulator;
using pred = bool;
using b16 = unsigned short;
using b32 = unsigned;
using b64 = unsigned long long;

template <class T> struct Two {
  T &low, &high;
};
template <class T> struct Four {
  T &a, &b, &c, &d;
};

// A block's own shared memory starts after what the driver reserves.
constexpr unsigned SHARED_BASE = 1024;
static char *at_shared(unsigned address, size_t bytes) { return in_shared(address - SHARED_BASE, bytes); }

template <class To, class From> static void mov_b32(To &to, From from) { to = __builtin_bit_cast(To, from); }
static void mov_b32(b32 &to, Two<b16> from) { to = from.low | from.high << 16; }
static void mov_b32(Two<b16> to, b32 from) { to.low = from, to.high = from >> 16; }
static void mov_b64(b64 &to, Two<const b32> from) { to = from.low | b64(from.high) << 32; }
static void setp_ne_u32(pred &to, b32 a, b32 b) { to = a != b; }
static void selp_u32(b32 &to, b32 a, b32 b, pred first) { to = first ? a : b; }
static void selp_b64(b64 &to, b64 a, b64 b, pred first) { to = first ? a : b; }
static void max_s32(b32 &to, int a, int b) { to = a > b ? a : b; }

static void prmt_b32(b32 &to, b32 low, b32 high, b32 choice) {
  if (choice & 0x8888) fail("a choice of bytes that is not modelled");
  to = 0;
  for (unsigned n = 0; n < 4; n++) to |= ((low | b64(high) << 32) >> 8 * (choice >> 4 * n & 7) & 255) << 8 * n;
}

static float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
static void ex2_approx_ftz_f32(float &to, float x) { to = flushed(__builtin_exp2f(x)); }
static void lg2_approx_ftz_f32(float &to, float x) { to = __builtin_log2f(flushed(x)); }
static void rcp_approx_ftz_f32(float &to, float x) { to = flushed(1 / flushed(x)); }

template <class T> static b32 pair(float high, float low) {
  return __builtin_bit_cast(b16, T(low)) | __builtin_bit_cast(b16, T(high)) << 16;
}
template <class T> static float half(b16 bits) { return __builtin_bit_cast(T, bits); }
template <class T> static void fma_pairs(b32 &to, b32 a, b32 b, b32 c) {
  auto at = [&](int shift) { return __builtin_fmaf(half<T>(a >> shift), half<T>(b >> shift), half<T>(c >> shift)); };
  to = pair<T>(at(16), at(0));
}
template <unsigned MANTISSA, int MOST> static void saturate_pair(b16 &to, float high, float low) {
  auto code = [](float x) { return x != x ? 127 : to_fp8<MANTISSA>(x > MOST ? MOST : x < -MOST ? -MOST : x); };
  to = code(low) | code(high) << 8;
}

constexpr auto fma_rn_f16x2 = fma_pairs<_Float16>, fma_rn_bf16x2 = fma_pairs<__bf16>;
constexpr auto cvt_rn_satfinite_e4m3x2_f32 = saturate_pair<3, 448>, cvt_rn_satfinite_e5m2x2_f32 = saturate_pair<2, 57344>;
static void cvt_rn_f16x2_f32(b32 &to, float high, float low) { to = pair<_Float16>(high, low); }
static void cvt_rn_bf16x2_f32(b32 &to, float high, float low) { to = pair<__bf16>(high, low); }
static void cvt_rn_f16x2_e4m3x2(b32 &to, b16 codes) { to = pair<_Float16>(from_e4m3(codes >> 8), from_e4m3(codes)); }
static void cvt_rn_f16x2_e5m2x2(b32 &to, b16 codes) { to = pair<_Float16>(from_e5m2(codes >> 8), from_e5m2(codes)); }
static void cvt_f32_f16(float &to, b16 from) { to = half<_Float16>(from); }
static void cvt_u16_u32(b16 &to, b32 from) { to = from; }
static void cvt_u32_u16(b32 &to, b16 from) { to = from; }

static void prefetch_global_L2(b64) {}
static void st_global_u16(b64 to, b32 bits) { *(b16 *)in_buffer(to, 2) = bits; }
static void ld_relaxed_gpu_global_u32(b32 &to, b64 from) { to = *(b32 *)in_buffer(from, 4); }
static void atom_inc_relaxed_gpu_global_u32(b32 &old, b64 at, b32 last) {
  b32 &counter = *(b32 *)in_buffer(at, 4);
  old = counter, counter = old < last ? old + 1 : 0;
}
constexpr auto atom_inc_acq_rel_gpu_global_u32 = atom_inc_relaxed_gpu_global_u32;
static void ld_global_nc_v2_u32(Two<b32> to, b64 from) {
  const b32 *words = (b32 *)in_buffer(from, 8);
  to.low = words[0], to.high = words[1];
}
static void ld_global_nc_v4_u32(Four<b32> to, b64 from) {
  const b32 *words = (b32 *)in_buffer(from, 16);
  to.a = words[0], to.b = words[1], to.c = words[2], to.d = words[3];
}

// How many operations a lane had issued when it closed each of its latest groups.
struct Groups {
  unsigned ends[8], count;
  void commit(unsigned issued) { ends[count++ % 8] = issued; }
  // How many of them are in the latest `pending` groups, or in none yet.
  unsigned left(unsigned issued, unsigned pending) const { return issued - ends[(count - 1 - pending) % 8]; }
};
static Groups copy_groups[MAX_THREADS];

static void cp_async_ca_shared_global_L2_128B(b32 to, b64 from, b32 bytes, b32 read) {
  const char zeros[16] = {};
  if (read && read != bytes) fail("a partial copy, which is not modelled");
  copies[thread()].start(at_shared(to, bytes), read ? in_buffer(from, bytes) : zeros, bytes);
}
constexpr auto cp_async_cg_shared_global_L2_128B = cp_async_ca_shared_global_L2_128B;
static void cp_async_commit_group() { copy_groups[thread()].commit(copies[thread()].issued); }
static void cp_async_wait_group(b32 pending) {
  copies[thread()].land(copy_groups[thread()].left(copies[thread()].issued, pending));
}
static void cp_async_wait_all() { copies[thread()].land(0); }

// What each lane brings to a warp-wide instruction, which gives the results to them all.
static struct Operands {
  b32 word, source, *words[4], a[4], b[2];
  float *sums;
  char *row;
} operands[MAX_THREADS];
static Operands *warp() { return operands + thread() / WAVE * WAVE; }

static void bar_warp_sync(int) { meet_wave(0); }
static void bar_sync(b32 number, b32 threads) { barrier(inside(number, 16, "no such barrier"), threads); }
static void bar_arrive(b32 number, b32 threads) { arrive(barriers[inside(number, 16, "no such barrier")], threads, threads); }

__attribute__((noinline)) static void shuffle(b32 &to, b32 word, b32 source, int site) {
  Operands &mine = operands[thread()];
  mine.word = word, mine.source = source, mine.words[0] = &to;
  meet_wave(site, [] {
    for (unsigned l = 0; l < WAVE; l++) *warp()[l].words[0] = warp()[warp()[l].source].word;
  });
}
static void shfl_sync_bfly_b32(b32 &to, b32 word, b32 mask, int, int, int site = __builtin_LINE()) {
  shuffle(to, word, (lane() ^ mask) % WAVE, site);
}
static void shfl_sync_idx_b32(b32 &to, b32 word, b32 source, b32 runs, int, int site = __builtin_LINE()) {
  shuffle(to, word, (lane() & runs >> 8) | (source % WAVE & ~(runs >> 8)), site);
}

__attribute__((noinline)) static void vote_sync_any_pred(pred &to, pred vote, int, int site = __builtin_LINE()) {
  operands[thread()].word = vote;
  meet_wave(site, [] {
    b32 any = 0;
    for (unsigned l = 0; l < WAVE; l++) any |= warp()[l].word;
    for (unsigned l = 0; l < WAVE; l++) warp()[l].source = any;
  });
  to = operands[thread()].source;
}

// Lane 8 * m + r names row r of matrix m. Lane l has the pair l % 4 of each matrix's row l / 4, or of that column.
template <bool IS_TRANSPOSED, bool STORES>
__attribute__((noinline)) static void move_matrices(Four<b32> words, b32 address, int site) {
  Operands &mine = operands[thread()];
  mine.row = at_shared(address, 16);
  mine.words[0] = &words.a, mine.words[1] = &words.b, mine.words[2] = &words.c, mine.words[3] = &words.d;
  meet_wave(site, [] {
    Operands *all = warp();
    for (unsigned l = 0; l < WAVE; l++)
      for (unsigned m = 0; m < 4; m++)
        for (unsigned e = 0; e < 2; e++) {
          const unsigned across = l / 4, along = l % 4 * 2 + e;
          b16 &stored = ((b16 *)all[8 * m + (IS_TRANSPOSED ? along : across)].row)[IS_TRANSPOSED ? across : along];
          b16 &held = ((b16 *)all[l].words[m])[e];
          STORES ? stored = held : held = stored;
        }
  });
}
static void ldmatrix_sync_aligned_m8n8_x4_shared_b16(Four<b32> to, b32 from, int site = __builtin_LINE()) {
  move_matrices<false, false>(to, from, site);
}
static void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(Four<b32> to, b32 from, int site = __builtin_LINE()) {
  move_matrices<true, false>(to, from, site);
}
static void stmatrix_sync_aligned_m8n8_x4_shared_b16(b32 to, Four<b32> from, int site = __builtin_LINE()) {
  move_matrices<false, true>(from, to, site);
}

// The 32 bytes of a row of A or a column of B that one product takes.
union Line {
  b32 words[8];
  b16 halves[16];
  unsigned char bytes[32];
};

// A line as numbers. fp8 has twice as many, which are added in pairs once they are multiplied.
struct Numbers {
  vector<float, 8> parts[4];
};
template <class T> static Numbers from_halves(const Line &line) {
  vector<T, 8> halves[2];
  __builtin_memcpy(halves, &line, sizeof line);
  return {widen(halves[0]), widen(halves[1])};
}
constexpr auto f16 = from_halves<_Float16>, bf16 = from_halves<__bf16>;
static Numbers e4m3(const Line &line) {
  Numbers numbers;
  for (unsigned n = 0; n < 32; n++) numbers.parts[n / 8][n % 8] = from_e4m3(line.bytes[n]);
  return numbers;
}

// Lane l has word l % 4 of each half of the rows l / 4 and l / 4 + 8 of A.
static void gather_rows(Line (&rows)[16], unsigned l, const b32 (&a)[4]) {
  for (unsigned r = 0; r < 4; r++) rows[l / 4 + r % 2 * 8].words[l % 4 + r / 2 * 4] = a[r];
}

// Adds 16 rows times one column to the lanes that have it: each has those two rows of the columns 2 * (l % 4) and the
// next, in every eight.
static void add_column(float *const (&sums)[WAVE], const Numbers (&rows)[16], const Numbers &b, unsigned column) {
  for (unsigned row = 0; row < 16; row++) {
    const auto &a = rows[row].parts;
    const auto eight = a[0] * b.parts[0] + a[1] * b.parts[1] + a[2] * b.parts[2] + a[3] * b.parts[3];
    const auto four = eight.lo + eight.hi;
    sums[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2] += four.x + four.y + four.z + four.w;
  }
}

// The sums are four registers in a row, and are added to in place.
template <Numbers (*decode)(const Line &)>
__attribute__((noinline)) static void mma(Four<float> sums, Four<const b32> a, Two<const b32> b, Four<float>) {
  Operands &mine = operands[thread()];
  mine.sums = &sums.a, mine.b[0] = b.low, mine.b[1] = b.high;
  mine.a[0] = a.a, mine.a[1] = a.b, mine.a[2] = a.c, mine.a[3] = a.d;
  meet_wave(-1, [] {
    Line rows[16], columns[8];
    Numbers numbers[16];
    float *sums[WAVE];
    for (unsigned l = 0; l < WAVE; l++) {
      gather_rows(rows, l, warp()[l].a), sums[l] = warp()[l].sums;
      for (unsigned r = 0; r < 2; r++) columns[l / 4].words[l % 4 + 4 * r] = warp()[l].b[r];
    }
    for (unsigned row = 0; row < 16; row++) numbers[row] = decode(rows[row]);
    for (unsigned column = 0; column < 8; column++) add_column(sums, numbers, decode(columns[column]), column);
  });
}
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<f16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<bf16>;

} // namespace ptx

#define __grid_constant__
#define __cvta_generic_to_shared(at) ((char *)(at) - emulator::shared + ptx::SHARED_BASE)
