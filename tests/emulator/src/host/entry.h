// The kernel's entry point.

namespace emulator {

static void **arguments;

template <class Parameter> constexpr bool is_slice = false;
template <class T> constexpr bool is_slice<Slice<T>> = true;

template <class Kernel, class Info> struct Entry;

// The last parameter is the `Info` or points to it. It has the length of each buffer.
template <class Info, class... Parameters> struct Entry<void(Parameters...), Info> {
  static constexpr size_t COUNT = sizeof...(Parameters);

  // Ends with 0.
  struct Sizes {
    size_t bytes[COUNT + 1] = {is_slice<Parameters> ? sizeof(void *) : sizeof(Parameters)...};
  };

  template <class Parameter> static Parameter argument(unsigned n) {
    if constexpr (is_slice<Parameter>) {
      void *last = arguments[COUNT - 1];
      const Info *info = (__is_same(Parameters, Info) || ...) ? (Info *)last : *(Info **)last;
      const Parameter slice{*(decltype(Parameter::data) *)arguments[n], info->static_meta[n]};
      buffers[n] = {(size_t)slice.data, slice.length * sizeof *slice.data};
      return slice;
    } else {
      Parameter value;
      __builtin_memcpy(&value, arguments[n], sizeof value);
      return value;
    }
  }

  // Braces evaluate from left to right, as a call's arguments need not.
  Entry(void (*function)(Parameters...), Parameters... values) { function(values...); }

  static void call(void (*function)(Parameters...)) {
    static_assert(COUNT <= sizeof buffers / sizeof *buffers);
    unsigned next = 0;
    buffer_count = COUNT;
    Entry{function, argument<Parameters>(next++)...};
    if (copies[thread()].issued != copies[thread()].landed) fail("a lane finished with copies in flight");
  }
};

} // namespace emulator

#define EMULATOR_ENTRY(name)                                                                                 \
  using EmulatorEntry = emulator::Entry<decltype(name), info_st>;                                            \
  extern "C" const EmulatorEntry::Sizes emulator_argument_bytes{};                                           \
  extern "C" void emulator_entry(emulator::Dim3 *grid, unsigned threads, unsigned bytes, void **arguments) { \
    emulator::arguments = arguments;                                                                         \
    emulator::kernel = [] { EmulatorEntry::call(name); };                                                    \
    emulator::run_grid(*grid, threads, bytes);                                                               \
  }
