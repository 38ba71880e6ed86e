// Switches between stacks.
#pragma once
#include <cstddef>

#if defined(__x86_64__) && defined(__ELF__) && !defined(EMU_PORTABLE)

// swapcontext makes a system call for the signal mask, which is ten times the cost of the switch.
struct Context {
  void** top;
};
extern "C" void emu_switch(Context* from, Context* to);
asm(R"(
  .pushsection .text
  .hidden emu_switch
  .globl emu_switch
emu_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

inline void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  void** end = reinterpret_cast<void**>(stack + size);
  end[-1] = nullptr;  // the return address, where a backtrace stops
  end[-2] = reinterpret_cast<void*>(entry);
  context.top = end - 8;
}

#else

#include <ucontext.h>
using Context = ucontext_t;
inline void emu_switch(Context* from, Context* to) { swapcontext(from, to); }

inline void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = size;
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
}

#endif
