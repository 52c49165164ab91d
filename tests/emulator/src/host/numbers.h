// The narrow formats. fp8 is OCP's: e4m3 has no infinity, and e5m2 is the high byte of an f16.

namespace emulator {

template <class T, int N> using vector = T __attribute__((ext_vector_type(N)));

static vector<float, 8> widen(vector<_Float16, 8> x) { return __builtin_convertvector(x, vector<float, 8>); }
static vector<float, 8> widen(vector<__bf16, 8> x) {
  return (vector<float, 8>)(__builtin_convertvector((vector<unsigned short, 8>)x, vector<unsigned, 8>) << 16);
}

static float from_e4m3(unsigned char code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent ? (8 + mantissa) * float(1 << exponent) / 1024 : mantissa / 512.0f;
  return (code & 127) == 127 ? __builtin_nanf("") : code & 128 ? -size : size;
}

static float from_e5m2(unsigned char code) { return __builtin_bit_cast(_Float16, (unsigned short)(code << 8)); }

// Rounds to the nearest even code with so many bits of mantissa. NaN gives 127, and so does what overflows e4m3.
template <unsigned MANTISSA> static unsigned to_fp8(float x) {
  constexpr unsigned BIAS = (1 << (6 - MANTISSA)) - 1, DROPPED = 23 - MANTISSA;
  const float size = __builtin_fabsf(x), steps = size * (1 << (BIAS - 1 + MANTISSA));
  const unsigned bits = __builtin_bit_cast(unsigned, size);
  const unsigned rounded = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  const unsigned normal = rounded - ((127 - BIAS) << MANTISSA);
  const unsigned code = steps < 1 << MANTISSA ? unsigned(__builtin_rintf(steps)) : normal < 127 ? normal : 127;
  return code | __builtin_bit_cast(unsigned, x) >> 31 << 7;
}

} // namespace emulator

// The compiler calls this for a cast to `__bf16`, and older libgcc lacks it. The result is the low half of a
// float register; returning a `__bf16` would call this again.
extern "C" __attribute__((visibility("hidden"))) float __truncsfbf2(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return __builtin_bit_cast(float, x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
