// The instructions that gfx950 has and gfx942 lacks.

namespace emulator {

// What each 16 lanes name, eight bytes each, is a matrix with rows of 16 elements. Each of them receives a column.
template <class Element, class Words> static Words read_transposed(size_t address, int site) {
  slots[lane()].address = in_shared(address - (size_t)shared, 8);
  meet_wave(site, [] {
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

static void load_to_lds(unsigned wave_base, const void *from) {
  copies[thread()].start(in_shared(wave_base - (unsigned)(size_t)shared + 16 * lane(), 16), from, 16);
}

static void await_loads(unsigned pending) { copies[thread()].land(pending); }

// The other half of `old` stays.
static unsigned to_e4m3_pair(float first, float second, unsigned old, bool high) {
  return (to_fp8<3>(first) | to_fp8<3>(second) << 8) << 16 * high | (old & 0xffff0000 >> 16 * high);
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
