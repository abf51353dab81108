// What an x86 processor and its operating system support. This file alone runs on all of them.
#include <cpuid.h>

#define EXPORTED extern "C" __attribute__((visibility("default")))

static bool has(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

// 2 for AMX's products of bfloat16, 1 for those of AVX-512 alone, and otherwise 0.
EXPORTED int lampjax_bfloat16_level() {
  constexpr unsigned AMX_BF16 = 1 << 22, AVX512_BF16 = 1 << 5;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  if (has(d, AMX_BF16)) return 2;
  return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, AVX512_BF16);
}

// 3 for AVX-512 whose products of bfloat16 are the processor's best, 2 for any other AVX-512, 1 for
// AVX2 with FMA, and otherwise 0.
EXPORTED int lampjax_level() {
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(saved, 0x6) || !has(b, bit_AVX2)) return 0;
  constexpr unsigned AVX512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  if (!has(saved, 0xE0) || !has(b, AVX512)) return 1;
  return 2 + (lampjax_bfloat16_level() == 1);
}
