// The instructions of gfx942. What it lacks is not declared, so a kernel that uses any of that does not compile.
// Nor are its fp8 conversions, whose encoding no cache has.

namespace emulator {

// An MFMA of half the depth is a full one whose operands end in zeros.
template <class Element, class Four> static vector<Element, 8> padded(Four x) {
  static_assert(sizeof x == 8);
  vector<Element, 8> all = {};
  __builtin_memcpy(&all, &x, 8);
  return all;
}

} // namespace emulator

#define EMULATOR_HALF_MFMA(size, Element, a, b, ...)                                                         \
  EMULATOR_MFMA(size, emulator::padded<Element>(a), emulator::padded<Element>(b), __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) EMULATOR_HALF_MFMA(16, __bf16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) EMULATOR_HALF_MFMA(16, _Float16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(...) EMULATOR_HALF_MFMA(32, __bf16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x8f16(...) EMULATOR_HALF_MFMA(32, _Float16, __VA_ARGS__)
