// This file declares what a compiled kernel and the runtime know of each other.
#pragma once

namespace emu {

// Fields are named for the attributes that ask for them.
struct Thread {
  unsigned thread_position_in_grid[3], thread_position_in_threadgroup[3];
  unsigned thread_index_in_threadgroup[1], thread_index_in_simdgroup[1];
  unsigned simdgroup_index_in_threadgroup[1];
};

struct Group {
  unsigned threadgroup_position_in_grid[3], threadgroups_per_grid[3], threads_per_grid[3];
  unsigned threads_per_threadgroup[3], dispatch_threads_per_threadgroup[3];
  unsigned simdgroups_per_threadgroup[1], threads_per_simdgroup[1], thread_execution_width[1];
};

using Body = void (*)(void* const* buffers, const Thread&, const Group&);

// A Site is the source line of a barrier or SIMD operation. Addresses won't do: calls get copied.
struct Site {
  unsigned line;
  constexpr Site(unsigned line = __builtin_LINE()) : line(line) {}
};

constexpr unsigned LANES = 32, LANE_BYTES = 32;

// A Wave holds the values that the active lanes of a SIMD group gave to one operation.
struct Wave {
  unsigned active, lane;
  bool folded;  // the first lane to resume reduces for all
  alignas(LANE_BYTES) unsigned char values[LANES][LANE_BYTES], fold[LANE_BYTES];
};

}  // namespace emu

extern "C" {
void emu_barrier(emu::Site);
emu::Wave* emu_exchange(const void* value, unsigned size, emu::Site, bool orders_memory);
[[noreturn]] void emu_no_component(int index, int count);
void emu_inactive(void* value, unsigned size, unsigned lane);
// The address of `shape` tells one variable from another.
void* emu_threadgroup(const unsigned* shape, const char* name, unsigned long size, unsigned element);
bool emu_compare_exchange(void* address, void* expected, const void* desired, unsigned size);
void emu_copy(void* to, const void* from, unsigned long size);
void emu_fill(void* to, int byte, unsigned long size);
}
