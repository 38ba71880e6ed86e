// This file checks each memory access. Kernels are built with the thread sanitizer, which
// calls a function before every load and store. The functions here replace its own library.
#pragma once
#include "state.h"

// Each buffer sits in the middle of a vast slot, so an address far outside still names its buffer.
static uintptr_t arena;
static unsigned slot_shift;
static Region buffers[SLOTS];
static size_t mapped[SLOTS][2];  // bytes of data, and of cells, which are at the slot's start

inline void forget_stamps() {
  for (size_t slot = 0; slot < SLOTS; slot++)
    reserve(mapped[slot][1], PROT_READ | PROT_WRITE, reinterpret_cast<void*>(arena + (slot << slot_shift)));
}

constexpr Stamp THREAD_BITS = MOST_THREADS - 1, SEVERAL = MOST_THREADS;
constexpr unsigned TICK_SHIFT = 11, TICK_BITS = (1 << 21) - 1;

inline Event about(Kind kind, const Region& region, uintptr_t address, bool writes) {
  Event event{.kind = kind, .slot = region.name ? -1 : &region - buffers, .writes = writes};
  event.index = address - region.start;
  if (region.name) {
    event.index = event.index < 0 ? (event.index + 1) / region.element - 1 : event.index / region.element;
    event.size = region.size / region.element;
    std::copy_n(region.shape, 3, event.shape);
    snprintf(event.name, sizeof event.name, "%s", region.name);
  }
  return event;
}

// Says whether the earlier access is sure to have happened before this thread's.
inline bool ordered(const Worker& w, Stamp earlier, unsigned me) {
  uint32_t serial = earlier >> 32, tick = earlier >> TICK_SHIFT & TICK_BITS;
  if (serial != w.serial) return serial < first_serial;
  if (tick < w.barrier_tick) return true;
  unsigned thread = earlier & THREAD_BITS;
  if (thread == me && !(earlier & SEVERAL)) return true;
  return thread / LANES == me / LANES && tick < w.simd_ticks[me / LANES];
}

__attribute__((noinline)) inline void race(Worker& w, const Region& region, uintptr_t address,
                                           bool writes, Stamp other, bool whole) {
  w.raced_across_groups |= other >> 32 != w.serial;
  bool lost = writes && whole && w.current->racy_read == address;
  if (!writes) w.current->racy_read = address;
  if (!lost && w.hazards[RACE].happened) return;
  Event event = about(lost ? LOST_UPDATE : RACE, region, address, writes);
  event.other_group = (other >> 32) - first_serial;
  // Threads run one at a time, so `x += 1` adds up in any order and no rerun would show this.
  if (lost) fail(event);
  record(w.hazards[RACE], event);
}

template <bool Writes>
inline void track(Worker& w, const Region& region, uintptr_t address, size_t size) {
  constexpr auto relaxed = std::memory_order_relaxed;
  unsigned me = w.current->thread.thread_index_in_threadgroup[0];
  Stamp now = Stamp(w.serial) << 32 | w.tick << TICK_SHIFT | me;
  size_t offset = address - region.start, last = (offset + size - 1) >> region.shift;
  for (size_t at = offset >> region.shift; at <= last; at++) {
    Cell& cell = region.cells[at];
    Stamp written = cell.write.load(relaxed), read = cell.read.load(relaxed);
    if (region.name) {  // the stamps of other threadgroups are about memory of their own
      if (written >> 32 != w.serial) written = 0;
      if (read >> 32 != w.serial) read = 0;
      if (!Writes && !written && !w.hazards[UNINITIALIZED].happened)
        record(w.hazards[UNINITIALIZED], about(UNINITIALIZED, region, address, false));
    }
    if (!ordered(w, written, me)) race(w, region, address, Writes, written, size >> region.shift);
    bool others_read = !ordered(w, read, me);
    if (Writes && others_read) race(w, region, address, true, read, false);
    if (Writes) cell.write.store(now, relaxed);
    else cell.read.store(others_read ? read | SEVERAL : now, relaxed);
  }
}

// Tracks an atomic update of a threadgroup variable, leaving a write stamp marked SEVERAL.
inline void track_update(Worker& w, const Region& region, uintptr_t address) {
  unsigned me = w.current->thread.thread_index_in_threadgroup[0];
  Cell& cell = region.cells[(address - region.start) >> region.shift];
  Stamp written = cell.write, read = cell.read;
  if (written >> 32 != w.serial)
    record(w.hazards[UNINITIALIZED], about(UNINITIALIZED, region, address, false));
  else if (!(written & SEVERAL) && !ordered(w, written, me))
    race(w, region, address, true, written, false);
  if (read >> 32 == w.serial && !ordered(w, read, me)) race(w, region, address, true, read, false);
  cell.write = Stamp(w.serial) << 32 | w.tick << TICK_SHIFT | SEVERAL | me;
}

// Constants in the kernel's library are the only other memory that it may read.
__attribute__((noinline)) inline void elsewhere(Worker& w, uintptr_t address, bool writes) {
  uintptr_t page = address >> 12, &known = w.known_pages[page % 16];
  Dl_info library;
  if (writes || !page || (known != page && !dladdr(reinterpret_cast<void*>(address), &library)))
    fail({.kind = WILD, .writes = writes});
  known = page;
}

inline const Region* region_of(Worker& w, uintptr_t address) {
  if ((address - arena) >> slot_shift < SLOTS) return &buffers[(address - arena) >> slot_shift];
  size_t variable = (address - w.variable_arena) >> VARIABLE_SHIFT;
  return variable < w.variable_count ? &w.variables[variable] : nullptr;
}

template <bool Writes>
__attribute__((always_inline)) inline void check(const void* pointer, size_t size) {
  Worker& w = *worker;
  uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (address - reinterpret_cast<uintptr_t>(&w) < OWN_BYTES || !size) return;
  const Region* region = region_of(w, address);
  if (!region) return elsewhere(w, address, Writes);
  size_t offset = address - region->start;
  if (offset >= region->size) fail(about(OUTSIDE, *region, address, Writes));
  if (size > region->size - offset) fail(about(OUTSIDE, *region, region->start + region->size, Writes));
  if (region->cells) track<Writes>(w, *region, address, size);
  else if (Writes) fail(about(READ_ONLY, *region, address, true));
}

template <class T>
bool compare_exchange(void* address, void* expected, const void* desired) {
  T* word = static_cast<T*>(address);
  T seen, wanted;
  if (desired) memcpy(&wanted, desired, sizeof(T));
  if (!expected) return __atomic_store_n(word, wanted, __ATOMIC_SEQ_CST), true;
  memcpy(&seen, expected, sizeof(T));
  bool done = false;
  if (desired) {
    done = __atomic_compare_exchange_n(word, &seen, wanted, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  } else {
    seen = __atomic_load_n(word, __ATOMIC_SEQ_CST);
  }
  memcpy(expected, &seen, sizeof(T));
  return done;
}

// This is how the undefined-behaviour sanitizer describes a subscript.
struct Subscript {
  struct Type {
    uint16_t kind, info;
    char name[1];
  };
  const char* file;
  uint32_t line, column;
  const Type *array, *index;
};

// This is how it describes an access through a misaligned pointer.
struct Misuse {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t alignment, kind;
};

extern "C" {

#define EMU_ACCESSES(N)                                                 \
  void __tsan_read##N(void* p) { check<false>(p, N); }                  \
  void __tsan_write##N(void* p) { check<true>(p, N); }                  \
  void __tsan_unaligned_read##N(void* p) { check<false>(p, N); }        \
  void __tsan_unaligned_write##N(void* p) { check<true>(p, N); }
EMU_ACCESSES(1) EMU_ACCESSES(2) EMU_ACCESSES(4) EMU_ACCESSES(8) EMU_ACCESSES(16)
void __tsan_read_range(void* p, size_t size) { check<false>(p, size); }
void __tsan_write_range(void* p, size_t size) { check<true>(p, size); }
void __tsan_init() {}

void emu_copy(void* to, const void* from, unsigned long size) {
  check<false>(from, size);
  check<true>(to, size);
  memmove(to, from, size);
}
void emu_fill(void* to, int byte, unsigned long size) {
  check<true>(to, size);
  memset(to, byte, size);
}
void* __tsan_memcpy(void* to, const void* from, size_t n) { return emu_copy(to, from, n), to; }
void* __tsan_memmove(void* to, const void* from, size_t n) { return emu_copy(to, from, n), to; }
void* __tsan_memset(void* to, int byte, size_t n) { return emu_fill(to, byte, n), to; }

void __ubsan_handle_out_of_bounds(const Subscript* where, uintptr_t index) {
  unsigned unused = 64 - (1 << (where->index->info >> 1));
  bool is_signed = where->index->info & 1;
  Event event{.kind = SUBSCRIPT};
  if (!strcmp(where->file, "kernel.metal")) event.line = where->line, event.column = where->column;
  event.index = is_signed ? int64_t(index << unused) >> unused : index;
  snprintf(event.name, sizeof event.name, "%s", &where->array->name[0]);
  fail(event);
}
void emu_no_component(int index, int count) {
  Event event{.kind = SUBSCRIPT, .index = index};
  snprintf(event.name, sizeof event.name, "vector[%d]", count);
  fail(event);
}
void __ubsan_handle_divrem_overflow(void*, uintptr_t, uintptr_t) { fail({.kind = DIVISION}); }

void __ubsan_handle_type_mismatch_v1(const Misuse* what, uintptr_t address) {
  bool writes = what->kind == 1;
  const Region* region = region_of(*worker, address);
  // A thread's own variables live in registers, where any cast works.
  if (region) fail(about(MISALIGNED, *region, address, writes));
}
void __ubsan_handle_missing_return(void*) { fail({.kind = NO_RETURN}); }

// With no `desired`, this only loads. With no `expected`, it only stores.
bool emu_compare_exchange(void* address, void* expected, const void* desired, unsigned size) {
  Worker& w = *worker;
  uintptr_t at = reinterpret_cast<uintptr_t>(address);
  const Region* region = region_of(w, at);
  if (!region) fail({.kind = WILD, .writes = true});
  // torch updates a half or a byte through the whole word around it.
  if (at + size <= region->start || at >= region->start + region->size)
    fail(about(OUTSIDE, *region, at, true));
  if (desired && !region->cells) fail(about(READ_ONLY, *region, at, true));
  // Updates commute with each other, but not with clearing a threadgroup's counter or reading it.
  if (region->name && !desired) track<false>(w, *region, at, size);
  else if (region->name && !expected) track<true>(w, *region, at, size);
  else if (region->name) track_update(w, *region, at);
  w.used_atomics = true;
  return size == 8   ? compare_exchange<uint64_t>(address, expected, desired)
         : size == 4 ? compare_exchange<uint32_t>(address, expected, desired)
                     : compare_exchange<uint8_t>(address, expected, desired);
}

void* emu_threadgroup(const unsigned* shape, const char* name, unsigned long size, unsigned element) {
  Worker& w = *worker;
  Region *region = w.variables, *end = region + w.variable_count;
  while (region < end && region->shape != shape) region++;
  if (region == end) {
    w.declared_bytes += size;
    if (w.declared_bytes > THREADGROUP_BYTES || w.variable_count == VARIABLES)
      fail({.kind = TOO_MUCH_MEMORY, .size = int64_t(w.declared_bytes)});
    uintptr_t middle = w.variable_arena + ((2 * w.variable_count++ + 1ul) << (VARIABLE_SHIFT - 1));
    unsigned shift = std::min(__builtin_ctz(element), 2);
    *region = {middle, size, w.variable_cells + w.cells_used, shift, element, shape, name, 0};
    w.cells_used += size >> shift;
  }
  if (region->serial != w.serial) memset(reinterpret_cast<void*>(region->start), launch->garbage, size);
  region->serial = w.serial;
  return reinterpret_cast<void*>(region->start);
}

// Returns room for a buffer of the next launch, or null. A size of zero empties the slot.
void* emu_place(unsigned slot, size_t size, unsigned offset, unsigned element, bool writable) {
  // A slot keeps up to KEPT bytes between launches, as touching fresh pages is slow.
  constexpr size_t KEPT = 32 << 20, PAGES = 1 << 16;
  for (unsigned shift = 38; !arena && shift >= 28; shift--)
    arena = reinterpret_cast<uintptr_t>(reserve(size_t(SLOTS) << (slot_shift = shift), PROT_NONE));
  char* cells = reinterpret_cast<char*>(arena + (size_t(slot) << slot_shift));
  size_t half = size_t(1) << (slot_shift - 1);
  unsigned shift = __builtin_ctz(element);
  char* parts[] = {cells + half, cells};
  size_t needs[] = {size + offset + 8, writable ? ((size >> shift) + 1) * sizeof(Cell) : 0};
  for (int i = 0; i < 2; i++) {
    size_t need = (needs[i] + PAGES - 1) / PAGES * PAGES, &have = mapped[slot][i];
    if (!arena || need > half) return nullptr;
    if (have > std::max(need, KEPT)) reserve(have, PROT_NONE, parts[i]), have = 0;
    if (need > have && mprotect(parts[i], need, PROT_READ | PROT_WRITE)) return nullptr;
    have = std::max(have, need);
  }
  buffers[slot] = {reinterpret_cast<uintptr_t>(parts[0] + offset), size,
                   writable ? reinterpret_cast<Cell*>(cells) : nullptr, shift};
  return parts[0] + offset;
}

}  // extern "C"
