// This file runs a grid. Threadgroups are spread over cores, and each one's threads are fibers.
#define _XOPEN_SOURCE 700  // macOS hides ucontext without these
#define _DARWIN_C_SOURCE
#include <csignal>
#include <new>
#include <thread>
#include <vector>

#include "memory.h"

namespace {

constexpr size_t GUARD_BYTES = 16 << 10;

char* stack(Worker& w, unsigned fiber) {
  return reinterpret_cast<char*>(&w) + WORKER_BYTES + fiber * STACK_BYTES;
}

Worker* make_worker() {
  constexpr int access = PROT_READ | PROT_WRITE;
  char* own = reserve(OWN_BYTES, access);
  char* variables = reserve(size_t(VARIABLES) << VARIABLE_SHIFT, access);
  char* cells = reserve(THREADGROUP_BYTES * sizeof(Cell), access);
  if (!own || !variables || !cells) return nullptr;
  Worker* w = new (own) Worker();
  w->variable_arena = reinterpret_cast<uintptr_t>(variables);
  w->variable_cells = reinterpret_cast<Cell*>(cells);
  for (unsigned i = 0; i < MOST_THREADS; i++) mprotect(stack(*w, i), GUARD_BYTES, PROT_NONE);
  return w;
}

// This handler runs on a stack of its own, as the thread's may be full.
void on_crash(int number, siginfo_t* info, void*) {
  if (!worker) return void(signal(number, SIG_DFL));  // not in a kernel, so crash as usual
  bool on_guard = uintptr_t(info->si_addr) - uintptr_t(worker) < OWN_BYTES;
  record(worker->fault, {.kind = on_guard ? STACK : CRASH, .index = number});
  // Without siglongjmp, macOS would take this stack to be still in use at the next crash.
  siglongjmp(worker->crashed, 1);
}

// While this lives, a kernel that crashes is a fault with a line, not the end of the process.
struct CrashHandler {
  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP};
  struct sigaction before[std::size(SIGNALS)];
  CrashHandler() {
    struct sigaction action = {};
    action.sa_sigaction = on_crash;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // a backtrace may crash too
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &action, &before[i]);
  }
  ~CrashHandler() {
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &before[i], nullptr);
  }
};

// A fiber runs one thread after another, until one has to wait. So most kernels need just one.
void run_threads() {
  Worker& w = *worker;
  Fiber& fiber = *w.current;
  Thread& t = fiber.thread;
  const Group& g = w.group;
  while (w.started < w.startable) {
    unsigned index = launch->reversed ? w.count - ++w.started : w.started++;
    for (int d = 0; d < 3; d++) {
      t.thread_position_in_threadgroup[d] = w.positions[index][d];
      t.thread_position_in_grid[d] = w.positions[index][d] +
          g.threadgroup_position_in_grid[d] * g.dispatch_threads_per_threadgroup[d];
    }
    t.thread_index_in_threadgroup[0] = index;
    t.thread_index_in_simdgroup[0] = index % LANES;
    t.simdgroup_index_in_threadgroup[0] = index / LANES;
    fiber.racy_read = 0;
    launch->body(w.buffers, t, g);
  }
  pause_as(DONE);
}

// Runs a fiber until it pauses. Returns false if the launch has failed.
bool resume(Worker& w, Fiber& fiber) {
  w.current = &fiber;
  emu_switch(&w.scheduler, &fiber.context);
  return !w.fault.happened;
}

// Runs one SIMD group until each of its lanes is at a barrier or done.
bool run_waves(Worker& w, Fiber* begin, Fiber* end) {
  while (true) {
    // Lanes that have diverged meet again further down, so those furthest up go first.
    Fiber* first = nullptr;
    for (Fiber* f = begin; f < end; f++)
      if (f->state == AT_WAVE && (!first || f->site.line < first->site.line)) first = f;
    if (!first) return true;
    w.wave.active = w.wave.folded = 0;
    for (Fiber* f = begin; f < end; f++) {
      if (f->state != AT_WAVE || f->site.line != first->site.line) continue;
      unsigned lane = f->thread.thread_index_in_simdgroup[0];
      if (f->offer_size == 4) memcpy(w.wave.values[lane], f->offer, 4);
      else memcpy(w.wave.values[lane], f->offer, f->offer_size);
      w.wave.active |= 1u << lane;
    }
    if (first->orders_memory)
      w.simd_ticks[first->thread.simdgroup_index_in_threadgroup[0]] = w.tick += w.tick < TICK_BITS;
    for (Fiber* f = begin; f < end; f++) {
      w.wave.lane = f->thread.thread_index_in_simdgroup[0];
      if (w.wave.active >> w.wave.lane & 1 && !resume(w, *f)) return false;
    }
  }
}

void enter_group(Worker& w, uint64_t index) {
  Group& g = w.group;
  w.group_index = index;
  w.serial = first_serial + index;
  bool reshaped = false;
  for (int d = 0; d < 3; d++) {
    unsigned at = g.threadgroup_position_in_grid[d] = index % g.threadgroups_per_grid[d];
    index /= g.threadgroups_per_grid[d];
    unsigned size = std::min(launch->group[d], launch->grid[d] - at * launch->group[d]);
    reshaped |= size != g.threads_per_threadgroup[d];
    g.threads_per_threadgroup[d] = size;
  }
  const unsigned* size = g.threads_per_threadgroup;
  w.count = size[0] * size[1] * size[2];
  g.simdgroups_per_threadgroup[0] = (w.count + LANES - 1) / LANES;
  for (unsigned i = 0; reshaped && i < w.count; i++) {
    w.positions[i][0] = i % size[0];
    w.positions[i][1] = i / size[0] % size[1];
    w.positions[i][2] = i / size[0] / size[1];
  }
  w.started = w.arrived = 0;
  w.tick = w.barrier_tick = 1;
  std::fill_n(w.simd_ticks, g.simdgroups_per_threadgroup[0], 0);
}

bool run_group(Worker& w, uint64_t index) {
  enter_group(w, index);
  auto simd = [](Fiber* f) { return f->thread.simdgroup_index_in_threadgroup[0]; };
  // Each SIMD group gets as far as it can before the next one starts, which brings out races.
  Fiber* end = w.fibers;
  for (Fiber* from = end; w.started < w.count; from = end) {
    for (w.startable = w.count; w.started < w.startable;) {
      unsigned i = end - w.fibers;
      // Stacks are staggered, or all their tops would compete for the same cache lines.
      prepare(end->context, stack(w, i), STACK_BYTES - i % 128 * 320, run_threads);
      if (!resume(w, *end)) return false;
      if (end->state == DONE) continue;
      unsigned first = simd(end++) * LANES;
      w.startable = launch->reversed ? w.count - first : std::min(first + LANES, w.count);
    }
    if (!run_waves(w, from, end)) return false;
  }
  while (true) {
    Fiber* first = std::find_if(w.fibers, end, [](Fiber& f) { return f.state == AT_BARRIER; });
    if (first == end) return true;
    unsigned there = std::count_if(first, end, [&](Fiber& f) {
      return f.state == AT_BARRIER && f.site.line == first->site.line;
    });
    if (there != w.count) {
      w.arrived = there;
      return resume(w, *first);  // which fails, with its own stack to show the line
    }
    w.barrier_tick = w.tick += w.tick < TICK_BITS;
    for (Fiber *from = w.fibers, *to = from; from < end; from = to) {
      for (; to < end && simd(to) == simd(from); to++)
        if (!resume(w, *to)) return false;
      if (!run_waves(w, from, to)) return false;
    }
  }
}

void work(Worker& w, std::atomic<uint64_t>& next, uint64_t groups) {
  worker = &w;
  stack_t ours = {}, theirs;
  ours.ss_sp = w.signal_stack;
  ours.ss_size = sizeof w.signal_stack;
  sigaltstack(&ours, &theirs);
  Group& g = w.group = {};
  for (int d = 0; d < 3; d++) {
    g.threads_per_grid[d] = launch->grid[d];
    g.dispatch_threads_per_threadgroup[d] = launch->group[d];
    g.threadgroups_per_grid[d] = (launch->grid[d] - 1) / launch->group[d] + 1;
  }
  g.threads_per_simdgroup[0] = g.thread_execution_width[0] = LANES;
  std::copy_n(launch->buffers, 32, w.buffers);
  std::fill_n(w.known_pages, 16, 0);
  w.variable_count = w.declared_bytes = w.cells_used = w.used_atomics = w.raced_across_groups = 0;
  w.fault = w.hazards[0] = w.hazards[1] = w.hazards[2] = {};
  uint64_t batch = MOST_THREADS / (launch->group[0] * launch->group[1] * launch->group[2]);
  if (sigsetjmp(w.crashed, 1)) next.store(groups);
  for (uint64_t from; (from = next.fetch_add(batch)) < groups;)
    for (uint64_t i = from; i < std::min(from + batch, groups) && !w.fault.happened; i++)
      if (!run_group(w, launch->reversed ? groups - 1 - i : i)) next.store(groups);
  sigaltstack(&theirs, nullptr);
  worker = nullptr;
}

// Keeps the lowest threadgroup's event, so that a report doesn't depend on which core was quicker.
void keep_first(Event& kept, const Event& other) {
  if (other.happened && (!kept.happened || other.group < kept.group)) kept = other;
}

}  // namespace

extern "C" {

void emu_barrier(Site site) {
  worker->current->site = site;
  pause_as(AT_BARRIER);
  if (worker->arrived) fail({.kind = BARRIER, .index = worker->arrived, .size = worker->count});
}

Wave* emu_exchange(const void* value, unsigned size, Site site, bool orders_memory) {
  Fiber& fiber = *worker->current;
  fiber.site = site;
  fiber.offer = value;
  fiber.offer_size = size;
  fiber.orders_memory = orders_memory;
  pause_as(AT_WAVE);
  return &worker->wave;
}

void emu_inactive(void* value, unsigned size, unsigned lane) {
  memset(value, launch->garbage, size);
  if (!worker->hazards[INACTIVE].happened)
    record(worker->hazards[INACTIVE], {.kind = INACTIVE, .index = lane});
}

// Runs a launch, or returns false if memory is short. It has 1 or more threads, under 2^31 groups.
bool emu_dispatch(Launch* request) {
  static std::vector<Worker*> workers;
  launch = request;
  uint64_t groups = 1;
  for (int d = 0; d < 3; d++) groups *= (launch->grid[d] - 1) / launch->group[d] + 1;
  size_t count = std::min<uint64_t>(launch->workers, groups);
  while (workers.size() < count) {
    Worker* made = make_worker();
    if (!made) return false;
    workers.push_back(made);
  }
  if (first_serial + groups > UINT32_MAX) {
    forget_stamps();
    for (Worker* w : workers) reserve(THREADGROUP_BYTES * sizeof(Cell), PROT_READ | PROT_WRITE, w->variable_cells);
    first_serial = 1;
  }
  CrashHandler handler;
  std::atomic<uint64_t> next = 0;
  std::vector<std::thread> threads;
  for (size_t i = 1; i < count; i++) threads.emplace_back([&, i] { work(*workers[i], next, groups); });
  work(*workers[0], next, groups);
  for (std::thread& thread : threads) thread.join();
  first_serial += groups;
  for (size_t i = 0; i < count; i++) {
    keep_first(launch->fault, workers[i]->fault);
    for (int kind = 0; kind < 3; kind++) keep_first(launch->hazards[kind], workers[i]->hazards[kind]);
    launch->used_atomics |= workers[i]->used_atomics;
    launch->raced_across_groups |= workers[i]->raced_across_groups;
  }
  return true;
}

}  // extern "C"
