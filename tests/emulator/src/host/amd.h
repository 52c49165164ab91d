// The instructions of every AMD chip with MFMA. For a wave-wide one, each lane leaves its operands in its slot and
// finds its result there.

namespace emulator {

static struct {
  vector<float, 8> a, b;
  float sums[16];
  char column[8];
  const char *address;
  unsigned long votes;
  unsigned source, word, received;
} slots[WAVE];

static unsigned permute(unsigned byte, unsigned word, int site) {
  slots[lane()].source = byte / 4 % WAVE, slots[lane()].word = word;
  meet_wave(site, [] {
    for (auto &slot : slots) slot.received = slots[slot.source].word;
  });
  return slots[lane()].received;
}

static unsigned long ballot(bool vote, int site) {
  slots[lane()].word = vote;
  meet_wave(site, [] {
    unsigned long votes = 0;
    for (unsigned l = 0; l < WAVE; l++) votes |= (unsigned long)slots[l].word << l;
    for (auto &slot : slots) slot.votes = votes;
  });
  return slots[lane()].votes;
}

// Lane l holds row l % SIZE of A and that column of B, at depths from 8 * (l / SIZE). Its register r of the
// sums is in that column too, at row 8 * (r / 4) + 4 * (l / SIZE) + r % 4.
template <unsigned SIZE, class Sums> static Sums mfma(vector<float, 8> a, vector<float, 8> b, Sums sums, int site) {
  slots[lane()].a = a, slots[lane()].b = b;
  __builtin_memcpy(slots[lane()].sums, &sums, sizeof sums);
  meet_wave(site, [] {
    for (unsigned l = 0; l < WAVE; l++)
      for (unsigned r = 0; r < SIZE * SIZE / WAVE; r++) {
        const unsigned row = 8 * (r / 4) + 4 * (l / SIZE) + r % 4;
        vector<float, 8> products = 0;
        for (unsigned deep = 0; deep < WAVE; deep += SIZE) products += slots[deep + row].a * slots[deep + l % SIZE].b;
        for (unsigned e = 0; e < 8; e++) slots[l].sums[r] += products[e];
      }
  });
  __builtin_memcpy(&sums, slots[lane()].sums, sizeof sums);
  return sums;
}

} // namespace emulator

#define EMULATOR_SITE (__COUNTER__ + 1)
#define EMULATOR_MFMA(size, a, b, sums, ...) emulator::mfma<size>(emulator::widen(a), emulator::widen(b), sums, EMULATOR_SITE)
#define __builtin_amdgcn_ds_bpermute(byte, word) emulator::permute(byte, word, EMULATOR_SITE)
#define __builtin_amdgcn_readfirstlane(word) emulator::permute(0, word, EMULATOR_SITE)
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_ballot_w64(vote) emulator::ballot(vote, EMULATOR_SITE)
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_s_setprio(level)
