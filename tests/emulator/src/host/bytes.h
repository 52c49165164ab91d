// `v_perm_b32`.

namespace emulator {

static unsigned pick_bytes(unsigned high, unsigned low, unsigned choice) {
  unsigned word = 0;
  for (unsigned shift = 0; shift < 32; shift += 8) {
    const unsigned n = choice >> shift & 255;
    if (n > 7 && n != 12) fail("a choice of bytes that is not modelled");
    if (n < 8) word |= ((n < 4 ? low : high) >> n % 4 * 8 & 255) << shift;
  }
  return word;
}

} // namespace emulator

#define __builtin_amdgcn_perm emulator::pick_bytes
