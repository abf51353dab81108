// SIMD vectors as wide as the processor's, as the compiler's vector types, and functions on them.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

// APART keeps a function out of line. INLINE forces inlining, and INLINED does so for a lambda.
#define APART inline __attribute__((noinline))
#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLLED _Pragma("GCC unroll 16")

using Int = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
constexpr int LANES = 4, REGISTERS = 32;
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

struct BFloat16 {
  uint16_t bits;
};

INLINE float widened(float x) { return x; }
INLINE float widened(BFloat16 x) { return __builtin_bit_cast(float, uint32_t(x.bits) << 16); }

constexpr float INFINITE = __builtin_inff(), LOWEST = -__FLT_MAX__, LOG2_E = 1.44269504f;

constexpr Int min(Int a, Int b) { return a < b ? a : b; }
constexpr Int max(Int a, Int b) { return a > b ? a : b; }
constexpr Int clamp(Int x, Int low, Int high) { return max(low, min(x, high)); }
// `parts` divides and rounds up. `padded` rounds up to whole vectors.
constexpr Int parts(Int length, Int size) { return (length + size - 1) / size; }
constexpr Int padded(Int length) { return parts(length, LANES) * LANES; }

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

INLINE Vec load(const float* from) {
  Vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE Vec load(const BFloat16* from) {
  uint16_t x __attribute__((vector_size(2 * LANES)));
  memcpy(&x, from, sizeof x);
  return (Vec)(__builtin_convertvector(x, Words) << 16);
}

INLINE Vec load(const uint8_t* from) {
  uint8_t x __attribute__((vector_size(LANES)));
  memcpy(&x, from, sizeof x);
  return __builtin_convertvector(__builtin_convertvector(x, Ints), Vec);
}

INLINE void store(float* to, Vec x) { memcpy(to, &x, sizeof x); }

// Rounds to nearest, with ties to even. A NaN is handled apart, or it could carry into the sign.
INLINE void store(BFloat16* to, Vec x) {
#if defined(__AVX512BF16__)
  const auto y = _mm512_cvtneps_pbh(x);
#else
  const Words bits = (Words)x, rounded = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 1 << 22;
  typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
  const Halves y = __builtin_convertvector(rounded >> 16, Halves);
#endif
  memcpy(to, &y, sizeof y);
}

// For whole numbers from 0 to 255.
INLINE void store(uint8_t* to, Vec x) {
  typedef uint8_t Bytes __attribute__((vector_size(LANES)));
  const Bytes y = __builtin_convertvector(__builtin_convertvector(x, Ints), Bytes);
  memcpy(to, &y, sizeof y);
}

// Copies `count` values, fewer than N, and reads no others. N values fill at most one vector. With
// CLEARS, the rest of the N values at `to` become 0. Otherwise they are not touched.
#if defined(__AVX512F__)
#define PARTIAL INLINE

template <int N, bool CLEARS, class T>
INLINE void copy_some(T* to, const T* from, Int count) {
  const uint64_t mask = (uint64_t(1) << max(count, 0) * sizeof(T)) - 1;
  if constexpr (N * sizeof(T) == 64) {
    CLEARS ? _mm512_storeu_si512(to, _mm512_maskz_loadu_epi8(mask, from))
           : _mm512_mask_storeu_epi8(to, mask, _mm512_loadu_si512(from));
  } else if constexpr (N * sizeof(T) == 32) {
    CLEARS ? _mm256_storeu_epi8(to, _mm256_maskz_loadu_epi8(mask, from))
           : _mm256_mask_storeu_epi8(to, mask, _mm256_loadu_epi8(from));
  } else {
    CLEARS ? _mm_storeu_epi8(to, _mm_maskz_loadu_epi8(mask, from))
           : _mm_mask_storeu_epi8(to, mask, _mm_loadu_epi8(from));
  }
}
#else
#define PARTIAL APART

template <int N, bool CLEARS, class T>
INLINE void copy_some(T* to, const T* from, Int count) {
  if (CLEARS) memset(to, 0, N * sizeof(T));
  UNROLLED for (int i = 0; i < N - 1; i++) if (i < count) to[i] = from[i];
}
#endif

template <class T>
PARTIAL Vec load_some(const T* from, Int count) {
  T some[LANES];
  copy_some<LANES, true>(some, from, count);
  return load(some);
}

template <class T>
PARTIAL void store_some(T* to, Vec x, Int count) {
  T all[LANES];
  store(all, x);
  copy_some<LANES, false>(to, all, count);
}

// These touch only the first `count` values. The other lanes read as 0.
template <class T>
INLINE Vec load(const T* from, Int count) {
  return __builtin_expect(count >= LANES, 1) ? load(from) : load_some(from, count);
}

template <class T>
INLINE void store(T* to, Vec x, Int count) {
  __builtin_expect(count >= LANES, 1) ? store(to, x) : store_some(to, x, count);
}

// Prefetches the cache line `bytes` after x, which may be beyond the end of the array.
INLINE void prefetch(const void* x, Int bytes) {
  __builtin_prefetch((const void*)(uintptr_t(x) + bytes));
}

// Calls use(j, count) for each vector of a row.
template <class Use>
INLINE void along(Int width, Use use) {
  Int j = 0;
  for (; j + LANES <= width; j += LANES) use(j, LANES);
  if (j < width) use(j, width - j);
}

// A pair is two bfloat16 in 32 bits. add_pairs adds both products of each lane's pairs to `sums`.
// The tests emulate that one instruction, so that the code around it runs on any processor.
#if defined(__AVX512BF16__)
constexpr bool HAS_PAIRS = true;

INLINE Vec add_pairs(Vec sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#else
#if defined(EMULATES_PAIRS)
constexpr bool HAS_PAIRS = true;
#else
constexpr bool HAS_PAIRS = false;
#endif

INLINE Vec add_pairs(Vec sums, Words a, Words b) {
  return sums + (Vec)(a >> 16 << 16) * (Vec)(b >> 16 << 16) + (Vec)(a << 16) * (Vec)(b << 16);
}
#endif

// The pairs of neighbours among the first `count` values, and then zeros.
INLINE Vec load_pairs(const BFloat16* from, Int count) {
  BFloat16 some[2 * LANES];
  count >= 2 * LANES ? void(memcpy(some, from, sizeof some))
                     : copy_some<2 * LANES, true>(some, from, count);
  return __builtin_bit_cast(Vec, some);
}

// The pair of each lane's two numbers, which are widened bfloat16.
INLINE Vec paired(Vec first, Vec second) { return (Vec)((Words)first >> 16 | (Words)second); }

INLINE Vec low_halves(Vec a, Vec b) { return __builtin_shufflevector(a, b, LOW_HALVES); }
INLINE Vec high_halves(Vec a, Vec b) { return __builtin_shufflevector(a, b, HIGH_HALVES); }

INLINE float sum(Vec x) {
  UNROLLED for (int left = LANES; left > 1; left /= 2) x = low_halves(x, x) + high_halves(x, x);
  return x[0];
}

// Transposes a matrix in registers. read(row, column, count) gives a part of a row, and use(column,
// row, x) receives a vector of that column's values, from that row on.
template <class Read, class Use>
INLINE void by_columns(Read read, Int rows, Int columns, Use use) {
  for (Int row = 0; row < rows; row += LANES) {
    for (Int column = 0; column < columns; column += LANES) {
      Vec x[LANES], y[LANES];
      const bool is_whole = row + LANES <= rows && column + LANES <= columns;
      if (is_whole) {
        UNROLLED for (int i = 0; i < LANES; i++) x[i] = read(row + i, column, LANES);
      } else {
        for (int i = 0; i < LANES; i++) {
          y[i] = row + i < rows ? read(row + i, column, columns - column) : Vec{};
        }
        UNROLLED for (int i = 0; i < LANES; i++) x[i] = y[i];
      }
      UNROLLED for (int left = LANES; left > 1; left /= 2) {
        Vec z[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
          z[2 * i] = low_halves(x[i], x[i + LANES / 2]);
          z[2 * i + 1] = high_halves(x[i], x[i + LANES / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) x[i] = z[i];
      }
      UNROLLED for (int i = 0; i < LANES; i++) {
        if (is_whole || column + i < columns) use(column + i, row, x[i]);
      }
    }
  }
}

// The same for a matrix whose rows are `step` apart.
template <class T, class Use>
INLINE void by_columns(const T* matrix, Int step, Int rows, Int columns, Use use) {
  const auto read = [=](Int i, Int j, Int count)
                        INLINED { return load(matrix + i * step + j, count); };
  by_columns(read, rows, columns, use);
}

// The functions below propagate NaN, unless their comments say otherwise.
INLINE Vec at_least(Vec x, Vec low) { return x < low ? low : x; }
INLINE Vec at_most(Vec x, Vec high) { return x > high ? high : x; }

INLINE Vec magnitude(Vec x) { return (Vec)((Words)x << 1 >> 1); }

// The largest lane. It may ignore a NaN.
INLINE float largest(Vec x) {
  UNROLLED for (int left = LANES; left > 1; left /= 2) {
    x = at_least(low_halves(x, x), high_halves(x, x));
  }
  return x[0];
}

// x with 0 in place of NaN and the infinities.
INLINE Vec finite(Vec x) { return x * 0 == 0 ? x : Vec{}; }

// 2^x as scale * (1 + rest), for x up to 127. Below -127, the scale is 0.
struct Power {
  Vec scale, rest;

  INLINE explicit Power(Vec x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // Leaves the biased exponent in the lowest bits.
    x = at_least(x, splat(-127));
    const Vec rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
    scale = (Vec)((Words)rounded << 23);
    rest =
        f *
        (0.69314719f +
         f * (0.24022651f +
              f * (0.055503571f + f * (0.0096180567f + f * (0.0013390867f + f * 0.00015461447f)))));
  }
};

INLINE Vec power_of_2(Vec x) {
  const Power power(x);
  return power.scale + power.scale * power.rest;
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + power_of_2(at_most(x * -LOG2_E, splat(127)))); }

INLINE Vec tanh(Vec x) {
  const Power power(at_most(x * (2 * LOG2_E), splat(30)));
  const Vec less_one = power.scale * power.rest + (power.scale - 1);
  return less_one / (less_one + 2);
}
