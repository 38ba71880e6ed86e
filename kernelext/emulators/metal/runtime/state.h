// This file holds the state of a launch, and records what goes wrong in it.
#pragma once
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "../stdlib/abi.h"
#include "context.h"

using namespace emu;

constexpr unsigned MOST_THREADS = 1024, SLOTS = 128, MOST_FRAMES = 16;
constexpr size_t STACK_BYTES = 256 << 10, THREADGROUP_BYTES = 32 << 10;
constexpr unsigned VARIABLES = 512, VARIABLE_SHIFT = 20;

// events.py mirrors Kind and Event. The first three kinds don't stop a launch.
enum Kind { RACE, UNINITIALIZED, INACTIVE, LOST_UPDATE, OUTSIDE, SUBSCRIPT, WILD, READ_ONLY,
            MISALIGNED, BARRIER, DIVISION, TOO_MUCH_MEMORY, STACK, CRASH, NO_RETURN };
struct Event {
  int64_t happened, kind, slot, writes, index, size;
  uint64_t group, other_group;
  uint32_t line, column;  // of a subscript in the translated text
  uint32_t position[3], shape[3];
  char name[96];
  uint64_t frames[MOST_FRAMES];  // offsets into the kernel's library
};

// events.py mirrors this struct too.
struct Launch {
  Body body;
  void* buffers[32];
  unsigned grid[3], group[3];
  int workers, reversed, garbage;
  int used_atomics, raced_across_groups;
  Event hazards[3], fault;
};

// A Stamp says who last touched an element: a threadgroup's serial number, a tick and a thread.
using Stamp = uint64_t;
struct Cell {
  std::atomic<Stamp> write, read;
};

// A Region is a buffer or a threadgroup variable.
struct Region {
  uintptr_t start;
  size_t size;
  Cell* cells;  // null if it is read-only
  unsigned shift;  // from bytes to cells
  unsigned element;
  const unsigned* shape;  // three extents, with zeros past the last
  const char* name;
  uint32_t serial;  // of the last threadgroup that declared it
};

enum State { RUNNING, AT_WAVE, AT_BARRIER, DONE };
struct Fiber {
  Context context;
  Thread thread;
  State state;
  Site site;
  const void* offer;
  unsigned offer_size;
  bool orders_memory;
  uintptr_t racy_read;
};

// A Worker is one core's state. Its stacks follow it in memory, so one range check covers both.
struct Worker {
  Context scheduler;
  sigjmp_buf crashed;
  Fiber* current;
  Group group;
  void* buffers[32];
  uint64_t group_index;
  uint32_t serial, tick, barrier_tick, simd_ticks[MOST_THREADS / LANES];
  unsigned started, startable, count, arrived, variable_count;
  bool used_atomics, raced_across_groups;
  size_t declared_bytes, cells_used;
  uintptr_t variable_arena, known_pages[16];
  Cell* variable_cells;
  Event hazards[3], fault;
  Wave wave;
  uint16_t positions[MOST_THREADS][3];
  Region variables[VARIABLES];
  Fiber fibers[MOST_THREADS];
  char signal_stack[128 << 10];
};
constexpr size_t WORKER_BYTES = (sizeof(Worker) + STACK_BYTES - 1) / STACK_BYTES * STACK_BYTES;
constexpr size_t OWN_BYTES = WORKER_BYTES + MOST_THREADS * STACK_BYTES;

static Launch* launch;
static uint32_t first_serial = 1;  // stamps below it are from earlier launches
static thread_local Worker* worker __attribute__((tls_model("initial-exec")));

// Reserves address space, which costs nothing until it is touched.
inline char* reserve(size_t size, int access, void* at = nullptr) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* memory = mmap(at, size, access, flags, -1, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<char*>(memory);
}

__attribute__((noinline, cold)) inline void record(Event& event, Event what) {
  if (event.happened) return;
  event = what;
  event.happened = true;
  event.group = worker->group_index;
  std::copy_n(worker->current->thread.thread_position_in_grid, 3, event.position);
  auto frame = [](_Unwind_Context* context, void* data) {
    uint64_t* frames = static_cast<Event*>(data)->frames;
    uint64_t* next = std::find(frames, frames + MOST_FRAMES, 0);
    int crashed;  // else the address is that of a return, just past the call
    char* call = reinterpret_cast<char*>(_Unwind_GetIPInfo(context, &crashed));
    call -= !crashed;
    Dl_info kernel, here;
    dladdr(reinterpret_cast<void*>(launch->body), &kernel);
    bool inside = dladdr(call, &here) && here.dli_fbase == kernel.dli_fbase;
    if (next == frames + MOST_FRAMES || (!inside && next != frames)) return _URC_END_OF_STACK;
    if (inside) *next = call - static_cast<char*>(kernel.dli_fbase);
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(frame, &event);
}

inline void pause_as(State state) {
  Worker& w = *worker;
  w.current->state = state;
  emu_switch(&w.current->context, &w.scheduler);
}

// Records a fault and never resumes the thread. Kernels own nothing that would need unwinding.
[[noreturn]] __attribute__((noinline, cold)) inline void fail(Event what) {
  record(worker->fault, what);
  pause_as(DONE);
  __builtin_unreachable();
}
