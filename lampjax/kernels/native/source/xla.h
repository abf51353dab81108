// The parts of XLA's foreign function interface (FFI) that the kernels use, at version 0.3.
//
// That is the version of the oldest supported jaxlib, which refuses any later one. With these
// declarations a build needs no jaxlib. A test compares them with the installed jaxlib's header.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace xla {

struct Extension;
struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
  int64_t state_type;
};

constexpr int ASKS_FOR_METADATA = 1, BFLOAT16 = 16, OUT_OF_MEMORY = 8;

struct Extension {
  size_t size;
  int type;
  Extension* next;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t rank, *shape;
};

struct Buffers {
  Header header;
  int64_t count;
  int* types;
  Buffer** items;
};

struct Array {
  int dtype;
  size_t size;
  void* data;
};

struct Attributes {
  Header header;
  int64_t count;
  int* types;
  void** names;
  Array** items;
};

struct NewError {
  Header header;
  const char* message;
  int code;
};

struct DropError {
  Header header;
  void* error;
};

struct Schedule {
  Header header;
  void* context;
  void (*task)(void*);
  void* data;
};

struct CountThreads {
  Header header;
  void* context;
  int64_t* count;
};

// Each function returns an error, or null.
struct Api {
  Header header;
  Version version;
  void* internal;
  void* (*new_error)(NewError*);
  void* unused;
  void (*drop_error)(DropError*);
  void* also_unused[8];
  void* (*schedule)(Schedule*);
  void* (*count_threads)(CountThreads*);
};

struct Frame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

}  // namespace xla
