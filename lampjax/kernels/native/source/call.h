// One call from XLA: its arrays and settings, and jobs on its thread pool.
#pragma once

#include <sched.h>
#include <stdlib.h>

#include "vectors.h"
#include "xla.h"

// An operand or a result, in row-major order. An operand that was left out has no elements.
struct Array {
  const xla::Buffer& buffer;

  Int operator[](int axis) const { return buffer.shape[axis]; }

  // These view the array as a matrix (rows, last axis), since XLA copies bfloat16 to reshape it.
  Int last() const { return buffer.shape[buffer.rank - 1]; }
  Int rows() const {
    Int count = 1;
    for (int axis = 0; axis < buffer.rank - 1; axis++) count *= buffer.shape[axis];
    return count;
  }

  template <class T = float>
  T* data() const {
    for (int axis = 0; axis < buffer.rank; axis++) {
      if (!buffer.shape[axis]) return nullptr;
    }
    return static_cast<T*>(buffer.data);
  }
};

// Calls use(a number of the array's type), which is float or BFloat16.
template <class Use>
INLINE void with_type_of(Array x, Use use) {
  x.buffer.dtype == xla::BFLOAT16 ? use(BFloat16()) : use(float());
}

// Owns an array of floats that is aligned to a cache line. It is null if allocation failed.
struct Memory {
  float* const floats;

  explicit Memory(Int count) : floats(static_cast<float*>(allocate(64 * parts(count + 1, 16)))) {}
  Memory(const Memory&) = delete;
  ~Memory() { free(floats); }

  static void* allocate(size_t bytes) {
    void* start;
    return posix_memalign(&start, 64, bytes) ? nullptr : start;
  }
};

// Hands out a job's own memory, a piece at a time.
struct Scratch {
  float* next;

  float* take(Int count) { return (next += padded(count)) - padded(count); }
};

// XLA flushes denormals to zero. A job must do so on whichever thread it runs.
struct Flushing {
#if defined(__x86_64__)
  const unsigned before = __builtin_ia32_stmxcsr();
  Flushing() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~Flushing() { __builtin_ia32_ldmxcsr(before); }
#else
  uint64_t before;
  Flushing() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" ::"r"(before | 1 << 24));
  }
  ~Flushing() { asm volatile("msr fpcr, %0" ::"r"(before)); }
#endif
};

// The jobs of one call. The calling thread takes jobs from the same counter as the pool's threads,
// and waits only for jobs that have begun, so a busy pool cannot make it hang. A pool thread may
// start after the call has ended, and then finds no job. The last thread to leave frees this
// struct.
struct Jobs {
  void (*run)(const void* body, Int job, float* scratch);
  const void* body;
  Int count, scratch, next, done, owners, failed;

  static Int add(Int& counter, Int step) {
    return __atomic_fetch_add(&counter, step, __ATOMIC_ACQ_REL);
  }

  void work() {
    Int job = add(next, 1);
    if (job >= count) return;
    const Flushing flushing;
    const Memory memory(scratch);
    for (; job < count; job = add(next, 1)) {
      if (memory.floats) {
        run(body, job, memory.floats);
      } else {
        add(failed, 1);
      }
      add(done, 1);
    }
  }

  void leave() {
    if (add(owners, -1) == 1) free(this);
  }

  static void help(void* jobs) {
    static_cast<Jobs*>(jobs)->work();
    static_cast<Jobs*>(jobs)->leave();
  }
};

class Call {
 public:
  // Waking a thread pays off for about this many multiplications.
  static constexpr double WORK_A_THREAD = 1e6;

  bool out_of_memory = false;

  explicit Call(const xla::Frame& frame) : frame(frame) {
    xla::CountThreads request{{sizeof request, nullptr}, frame.context, &pool};
    if (failed(frame.api->count_threads(&request))) pool = 1;
  }

  Array operand(int i) const { return {*frame.operands.items[i]}; }
  Array result(int i) const { return {*frame.results.items[i]}; }
  Int setting(int i) const { return static_cast<const Int*>(frame.attributes.items[0]->data)[i]; }

  // How many threads to use for `work` multiplications.
  Int threads(double work) const { return clamp(work / WORK_A_THREAD, 1, max(pool, 1)); }

  // Runs body(job, scratch) for each of `count` jobs, in any order, with `scratch` floats of memory
  // for each thread. No result may depend on which thread runs a job.
  template <class Body>
  void each(Int count, Int threads, Int scratch, const Body& body) {
    Jobs* jobs = out_of_memory ? nullptr : static_cast<Jobs*>(malloc(sizeof(Jobs)));
    if ((out_of_memory = !jobs)) return;
    const auto run = [](const void* body, Int job, float* scratch) {
      (*static_cast<const Body*>(body))(job, Scratch{scratch});
    };
    const Int helpers = max(min(threads, count) - 1, 0);
    *jobs = {run, &body, count, scratch, 0, 0, 1 + helpers, 0};
    for (Int i = 0; i < helpers; i++) {
      xla::Schedule request{{sizeof request, nullptr}, frame.context, Jobs::help, jobs};
      if (failed(frame.api->schedule(&request))) jobs->leave();
    }
    jobs->work();
    while (__atomic_load_n(&jobs->done, __ATOMIC_ACQUIRE) < count) sched_yield();
    out_of_memory = jobs->failed;
    jobs->leave();
  }

  bool has(const Memory& memory) { return !(out_of_memory |= !memory.floats); }

 private:
  const xla::Frame& frame;
  Int pool = 1;

  bool failed(void* error) const {
    xla::DropError request{{sizeof request, nullptr}, error};
    if (error) frame.api->drop_error(&request);
    return error;
  }
};

// A result that is the sum of several jobs' partial results (shares), added in a fixed order.
struct Sums {
  float* const result;
  const Int size, shares;
  const Memory others{(shares - 1) * padded(size)};

  Sums(Call& call, float* result, Int size, Int shares)
      : result(result), size(size), shares(shares) {
    call.has(others);
  }

  float* share(Int i) const { return i ? others.floats + (i - 1) * padded(size) : result; }

  void finish(Call& call) const {
    constexpr Int LENGTH = 4096;
    call.each(parts(size, LENGTH), call.threads(8.0 * size * (shares - 1)), 0,
              [&](Int job, Scratch) {
                for (Int i = 1; i < shares; i++) {
                  for (Int j = job * LENGTH; j < min((job + 1) * LENGTH, size); j += LANES) {
                    store(result + j, load(result + j, size - j) + load(share(i) + j, size - j),
                          size - j);
                  }
                }
              });
  }
};

inline void* handle(const xla::Frame& frame, void (*kernel)(Call&)) {
  if (xla::Extension* asked = frame.header.extension;
      asked && asked->type == xla::ASKS_FOR_METADATA) {
    asked->metadata->version = {{sizeof(xla::Version), nullptr}, 0, 3};
    asked->metadata->traits = 0;
    return nullptr;
  }
  Call call(frame);
  kernel(call);
  xla::NewError error{{offsetof(xla::NewError, code) + sizeof(int), nullptr},
                      "a kernel of lampjax ran out of memory.",
                      xla::OUT_OF_MEMORY};
  return call.out_of_memory ? frame.api->new_error(&error) : nullptr;
}

// Defines a function of a Call, and exports it to XLA as lampjax_<name>.
#define KERNEL(name)                                                                          \
  static void name(Call&);                                                                    \
  extern "C" __attribute__((visibility("default"))) void* lampjax_##name(xla::Frame* frame) { \
    return handle(*frame, name);                                                              \
  }                                                                                           \
  static void name(Call& call)
