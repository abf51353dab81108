// What an x86 processor and its operating system support. This file alone runs on all of them.
#include <cpuid.h>

// 2 for AVX-512, 1 for AVX2 with FMA, and otherwise 0.
extern "C" __attribute__((visibility("default"))) int lampjax_level() {
  const auto has = [](unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; };
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(saved, 0x6) || !has(b, bit_AVX2)) return 0;
  return 1 + (has(saved, 0xE0) && has(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL));
}
