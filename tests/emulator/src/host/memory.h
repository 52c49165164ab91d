// Checked memory, and the kernel's entry point. The translation makes each buffer parameter a `Slice`, and
// sends each subscript of an array, in LDS or in registers, through `inside`.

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
};

static void **arguments;

// Every parameter but the last is a buffer, whose length CubeCL passes in the last.
template <class Info, class... Parameters> static void call(void (*function)(Parameters...)) {
  const Info *info = *(Info **)arguments[sizeof...(Parameters) - 1];
  unsigned next = 0;
  auto argument = [&]<class Parameter>(Parameter *) {
    const unsigned n = next++;
    if constexpr (__is_pointer(Parameter)) return info;
    else if constexpr (__is_same(Parameter, Info)) return *info;
    else return Parameter{*(decltype(Parameter::data) *)arguments[n], info->static_meta[n]};
  };
  // Braces evaluate from left to right, as a call's arguments need not.
  struct Call {
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  } call{function, argument((Parameters *)nullptr)...};
}

template <class... Parameters> constexpr size_t count(void (*)(Parameters...)) { return sizeof...(Parameters); }

// The size of the last parameter if it is passed by value, and otherwise 0.
template <class Info, class... Parameters> constexpr size_t by_value(void (*)(Parameters...)) {
  return (__is_same(Parameters, Info) + ...) * sizeof(Info);
}

} // namespace emulator

#define EMULATOR_ENTRY(name)                                                                                 \
  extern "C" const size_t emulator_arguments = emulator::count(name);                                        \
  extern "C" const size_t emulator_value_bytes = emulator::by_value<info_st>(name);                          \
  extern "C" void emulator_entry(emulator::Dim3 *grid, unsigned threads, unsigned bytes, void **arguments) { \
    emulator::arguments = arguments;                                                                         \
    emulator::kernel = [] { emulator::call<info_st>(name), emulator::require_no_loads(); };                  \
    emulator::run_grid(*grid, threads, bytes);                                                               \
  }
