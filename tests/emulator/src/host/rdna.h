// The instructions of RDNA 3 or 4, with the layouts that AMD's matrix instruction calculator gives. Each has only its own WMMA.

namespace emulator {

static struct {
  float a[16], b[16];
} operands[WAVE];

// Lane l gives row l % 16 of A and that column of B: the whole depth, which must be the same in both halves of the wave, or
// runs of four in turns.
template <class Element, class Given> static vector<float, 8> wmma(Given a, Given b, vector<float, 8> sums, int site) {
  constexpr bool IS_WHOLE = sizeof a == 32;
  for (unsigned eight = 0; eight <= IS_WHOLE; eight++) {
    vector<Element, 8> narrow[2];
    __builtin_memcpy(narrow, (char *)&a + 16 * eight, 16), __builtin_memcpy(narrow + 1, (char *)&b + 16 * eight, 16);
    const vector<float, 8> wide_a = widen(narrow[0]), wide_b = widen(narrow[1]);
    auto &own = operands[IS_WHOLE ? lane() : lane() % 16];
    for (unsigned e = 0; e < 8; e++) {
      const unsigned deep = IS_WHOLE ? 8 * eight + e : e / 4 * 8 + lane() / 16 * 4 + e % 4;
      own.a[deep] = wide_a[e], own.b[deep] = wide_b[e];
    }
  }
  __builtin_memcpy(slots[lane()].sums, &sums, sizeof sums);
  meet_wave(site, [] {
    if (IS_WHOLE && __builtin_memcmp(operands, operands + 16, sizeof operands / 2))
      fail("the halves of a wave gave a WMMA different operands");
    for (unsigned l = 0; l < WAVE; l++)
      for (unsigned r = 0; r < 8; r++) {
        vector<float, 16> row, column;
        __builtin_memcpy(&row, operands[IS_WHOLE ? 2 * r + l / 16 : l / 16 * 8 + r].a, sizeof row);
        __builtin_memcpy(&column, operands[l % 16].b, sizeof column);
        row *= column;
        for (unsigned e = 0; e < 16; e++) slots[l].sums[r] += row[e];
      }
  });
  __builtin_memcpy(&sums, slots[lane()].sums, sizeof sums);
  return sums;
}

static unsigned swap_halves(unsigned word, unsigned first_choices, unsigned last_choices, int site) {
  const unsigned choice = (lane() % 16 < 8 ? first_choices : last_choices) >> lane() % 8 * 4 & 15;
  return permute(4 * ((lane() & 16 ^ 16) + choice), word, site);
}

} // namespace emulator

#define __builtin_amdgcn_ballot_w32(vote) emulator::ballot(vote, EMULATOR_SITE)
#define __builtin_amdgcn_permlanex16(old, word, first, last, ...) emulator::swap_halves(word, first, last, EMULATOR_SITE)
#if EMULATOR_RDNA == 3
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) emulator::wmma<__bf16, emulator::vector<short, 16>>(__VA_ARGS__, EMULATOR_SITE)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) emulator::wmma<_Float16, emulator::vector<_Float16, 16>>(__VA_ARGS__, EMULATOR_SITE)
#else
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(...) emulator::wmma<__bf16, emulator::vector<short, 8>>(__VA_ARGS__, EMULATOR_SITE)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) emulator::wmma<_Float16, emulator::vector<_Float16, 8>>(__VA_ARGS__, EMULATOR_SITE)
#endif
