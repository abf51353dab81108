// All the kernels, compiled once for each set of instructions. They trust the shapes that the
// Python beside them gives, none of which is empty, and the tables of a convolution, but
// no value of a user's decides an address unchecked.
#include "attention.h"
#include "cache.h"
#include "columns.h"
#include "convolution.h"
#include "cross_entropy.h"
#include "depthwise.h"
#include "groups.h"
#include "integers.h"
#include "normalization.h"
#include "pooling.h"
#include "product.h"
#include "recurrence.h"
#include "resampling.h"
#include "trees.h"
#include "winograd.h"
