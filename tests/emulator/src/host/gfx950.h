// The instructions that gfx950 has and gfx942 lacks.

namespace emulator {

static char *lds(size_t offset, size_t bytes) {
  if (offset % bytes || offset > shared_bytes - bytes) fail("an access outside LDS, or misaligned");
  return shared + offset;
}

// What each 16 lanes name, eight bytes each, is a matrix with rows of 16 elements. Each of them receives a column.
template <class Element, class Words> static Words read_transposed(size_t address, int site) {
  slots[lane()].address = lds(address - (size_t)shared, 8);
  park(site, [] {
    constexpr unsigned COUNT = 8 / sizeof(Element);
    for (unsigned l = 0; l < WAVE; l++)
      for (unsigned row = 0; row < COUNT; row++) {
        const unsigned at = 16 * row + l % 16;
        ((Element *)slots[l].column)[row] = ((const Element *)slots[l / 16 * 16 + at / COUNT].address)[at % COUNT];
      }
  });
  return __builtin_bit_cast(Words, slots[lane()].column);
}

// Trades the odd runs of `distance` lanes of the first word for the even runs of the second.
static vector<unsigned, 2> swap_lanes(unsigned distance, unsigned first, unsigned second, int site) {
  const bool is_odd = lane() & distance;
  const unsigned taken = permute(4 * (lane() ^ distance), is_odd ? first : second, site);
  return {is_odd ? taken : first, is_odd ? second : taken};
}

// Loads to LDS land in order and as late as they may: at a wait that counts them, never at a barrier. Until
// then their destination holds NaN.
constexpr unsigned MAX_LOADS = 256;
static struct Loads {
  struct {
    char *to, data[16];
  } queue[MAX_LOADS];
  unsigned issued, landed;
} loads[MAX_THREADS];

static void load_to_lds(unsigned wave_base, const void *from) {
  Loads &mine = loads[current - lanes];
  if (mine.issued - mine.landed == MAX_LOADS) fail("too many loads in flight");
  auto &load = mine.queue[mine.issued++ % MAX_LOADS];
  load.to = lds(wave_base - (unsigned)(size_t)shared + 16 * lane(), 16);
  __builtin_memcpy(load.data, from, 16);
  __builtin_memset(load.to, 0xff, 16);
}

static void await_loads(unsigned pending) {
  for (Loads &mine = loads[current - lanes]; mine.issued - mine.landed > pending; mine.landed++) {
    auto &load = mine.queue[mine.landed % MAX_LOADS];
    __builtin_memcpy(load.to, load.data, 16);
  }
}

static void require_no_loads() {
  if (loads[current - lanes].issued != loads[current - lanes].landed) fail("a lane finished with loads in flight");
}

// The OCP formats: e4m3 has no infinity, and e5m2 is the high byte of an f16.
static float from_e4m3(unsigned char code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent ? (8 + mantissa) * float(1 << exponent) / 1024 : mantissa / 512.0f;
  return (code & 127) == 127 ? __builtin_nanf("") : code & 128 ? -size : size;
}

static float from_e5m2(unsigned char code) { return __builtin_bit_cast(_Float16, (unsigned short)(code << 8)); }

// Rounds to nearest even, and overflows to NaN.
static unsigned to_e4m3(float x) {
  const float size = __builtin_fabsf(x);
  const unsigned bits = __builtin_bit_cast(unsigned, size);
  const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const unsigned code = size < 1 / 64.0f ? unsigned(__builtin_rintf(size * 512)) : normal < 127 ? normal : 127;
  return code | __builtin_bit_cast(unsigned, x) >> 31 << 7;
}

// The other half of `old` stays.
static unsigned to_e4m3_pair(float first, float second, unsigned old, bool high) {
  return (to_e4m3(first) | to_e4m3(second) << 8) << 16 * high | (old & 0xffff0000 >> 16 * high);
}

// A byte of A meets the same byte of B, in the same half of the wave, so this is four products of eight bytes a lane.
template <int... FORMATS_AND_SCALES>
static vector<float, 16> mfma_e4m3(vector<int, 8> a, vector<int, 8> b, vector<float, 16> sums, int site) {
  static_assert((FORMATS_AND_SCALES | ...) == 0, "only e4m3 with no scales is modelled");
  for (unsigned first = 0; first < 32; first += 8) {
    vector<float, 8> wide_a, wide_b;
    for (unsigned e = 0; e < 8; e++)
      wide_a[e] = from_e4m3(((unsigned char *)&a)[first + e]), wide_b[e] = from_e4m3(((unsigned char *)&b)[first + e]);
    sums = mfma<32>(wide_a, wide_b, sums, site);
  }
  return sums;
}

template <class To> static vector<To, 2> from_fp8(float (*decode)(unsigned char), unsigned word, float scale, bool high) {
  return {To(decode(word >> 16 * high) * scale), To(decode(word >> (16 * high + 8)) * scale)};
}

static vector<float, 2> from_fp4(unsigned word, float scale, unsigned byte) {
  const float codes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return {codes[word >> 8 * byte & 15] * scale, codes[word >> (8 * byte + 4) & 15] * scale};
}

} // namespace emulator

#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(...) EMULATOR_MFMA(16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(...) EMULATOR_MFMA(16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16(...) EMULATOR_MFMA(32, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x16_f16(...) EMULATOR_MFMA(32, __VA_ARGS__)
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, sums, ...) emulator::mfma_e4m3<__VA_ARGS__>(a, b, sums, EMULATOR_SITE)
#define __builtin_amdgcn_ds_read_tr16_b64_v4i16(address) emulator::read_transposed<short, emulator::vector<short, 4>>((size_t)(address), EMULATOR_SITE)
#define __builtin_amdgcn_ds_read_tr8_b64_v2i32(address) emulator::read_transposed<char, emulator::vector<int, 2>>((size_t)(address), EMULATOR_SITE)
#define __builtin_amdgcn_permlane16_swap(first, second, ...) emulator::swap_lanes(16, first, second, EMULATOR_SITE)
#define __builtin_amdgcn_permlane32_swap(first, second, ...) emulator::swap_lanes(32, first, second, EMULATOR_SITE)
// The median of three, which is the least of the others if one is NaN.
#define __builtin_amdgcn_fmed3f(x, high, low) __builtin_fminf(__builtin_fmaxf(x, low), high)
#define __builtin_amdgcn_cvt_pk_fp8_f32 emulator::to_e4m3_pair
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(...) emulator::from_fp8<__bf16>(emulator::from_e4m3, __VA_ARGS__)
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(...) emulator::from_fp8<__bf16>(emulator::from_e5m2, __VA_ARGS__)
#define __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(...) emulator::from_fp8<_Float16>(emulator::from_e4m3, __VA_ARGS__)
#define __builtin_amdgcn_cvt_scalef32_pk_f16_bf8(...) emulator::from_fp8<_Float16>(emulator::from_e5m2, __VA_ARGS__)
#define __builtin_amdgcn_cvt_scalef32_pk_f32_fp4 emulator::from_fp4
