// Runs the native kernels without XLA, so that a sanitizer or an emulator can watch them.
//
// A request on the standard input is 64-bit numbers: the kernel's place in KERNELS, the threads,
// the settings, then the operands and the results, each as a dtype, a size in bytes and a shape. A
// list begins with its length, and an operand ends with its bytes. The answer is the results'
// bytes.
#include <pthread.h>
#include <stdio.h>

#include "kernels.cc"

static Int threads;

static void fill(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

static Int number() {
  Int x;
  fill(&x, sizeof x);
  return x;
}

static Int* numbers(Int count) {
  Int* x = static_cast<Int*>(malloc(count * sizeof(Int)));
  fill(x, count * sizeof(Int));
  return x;
}

struct Arrays {
  xla::Buffer buffers[16], *items[16];
  Int bytes[16], count = number();

  explicit Arrays(bool are_given) {
    for (Int i = 0; i < count; i++) {
      xla::Buffer& buffer = *(items[i] = buffers + i);
      buffer.dtype = number();
      buffer.data = malloc(bytes[i] = number());
      buffer.shape = numbers(buffer.rank = number());
      are_given ? fill(buffer.data, bytes[i]) : void(memset(buffer.data, 0xFF, bytes[i]));  // NaN
    }
  }

  ~Arrays() {
    for (Int i = 0; i < count; i++) free(buffers[i].data), free(buffers[i].shape);
  }
};

static void* start(xla::Schedule* request) {
  const auto run = [](void* task) -> void* {
    const xla::Schedule own = *static_cast<xla::Schedule*>(task);
    free(task);
    own.task(own.data);
    return nullptr;
  };
  pthread_t thread;
  pthread_create(&thread, nullptr, run, memcpy(malloc(sizeof *request), request, sizeof *request));
  pthread_detach(thread);
  return nullptr;
}

int main() {
  void* (*const kernels[])(xla::Frame*) = {KERNELS};
  xla::Api api = {};
  api.schedule = start;
  api.count_threads = [](xla::CountThreads* request) -> void* {
    return *request->count = threads, nullptr;
  };
  while (true) {
    const Int kernel = number();
    threads = number();
    xla::Array settings = {0, size_t(number()), nullptr}, *attribute = &settings;
    settings.data = numbers(settings.size);
    Arrays operands(true), results(false);
    xla::Frame frame = {};
    frame.api = &api;
    frame.operands.items = operands.items;
    frame.results.items = results.items;
    frame.attributes.items = &attribute;
    kernels[kernel](&frame);
    for (Int i = 0; i < results.count; i++)
      fwrite(results.buffers[i].data, 1, results.bytes[i], stdout);
    fflush(stdout);
    free(settings.data);
  }
}
