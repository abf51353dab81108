// All the kernels, compiled once for each instruction set. They trust the shapes that the Python
// passes, none of which is empty, and a convolution's tables. Any value of the user's that decides
// an address is checked first.
//
// Read vectors.h, call.h and tiles.h first: the other files build on them.
//
// The comment above each KERNEL is its signature, as (operands; integer settings) -> (results). In
// a backward pass, `of_x` is the gradient of x. Comments use these terms:
//
// - job: one piece of a call's work, which runs on one thread.
// - lane: one number in a SIMD vector.
// - depth: the contracted axis of a matrix product. A slab is a range of the depth.
// - panel: up to PANEL columns of a product's right factor, copied (packed) to be contiguous.
// - tile: the block of a product's result that is accumulated in registers.
// - pair: two bfloat16 in 32 bits, which some processors multiply with one instruction.
// - cell: one position in an image. A tap is one position in a convolution's kernel.
// - turned: transposed.
#include "alignment.h"
#include "attention.h"
#include "cache.h"
#include "columns.h"
#include "convolution.h"
#include "cross_entropy.h"
#include "depthwise.h"
#include "elementwise.h"
#include "groups.h"
#include "integers.h"
#include "lookup.h"
#include "normalization.h"
#include "pooling.h"
#include "product.h"
#include "recurrence.h"
#include "reduction.h"
#include "resampling.h"
#include "rowwise.h"
#include "trees.h"
#include "winograd.h"
