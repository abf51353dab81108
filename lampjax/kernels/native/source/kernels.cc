// All the kernels, compiled once for each set of instructions. They trust the shapes that the
// Python beside them gives, none of which is empty, but no value in an array decides an address.
#include "attention.h"
#include "convolution.h"
#include "normalization.h"
#include "product.h"
#include "recurrence.h"
