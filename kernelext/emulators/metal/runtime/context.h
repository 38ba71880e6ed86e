// This file switches between the stacks of fibers, which are the emulated GPU threads.
#pragma once
#include <cstddef>

#if !defined(EMU_PORTABLE) && ((defined(__x86_64__) && defined(__ELF__)) || defined(__aarch64__))

// swapcontext makes a system call for the signal mask, which is ten times the cost of the switch.
struct Context {
  void** top;
};
// The symbol is named explicitly, as Mach-O would put an underscore first.
extern "C" __attribute__((visibility("hidden"))) void emu_switch(Context* from, Context* to)
    __asm__("emu_switch");

#if defined(__x86_64__)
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
// The link register is cleared, so that a backtrace stops at a fiber's entry.
asm(R"(
  .text
  .p2align 2
  .globl emu_switch
emu_switch:
  stp x29, x30, [sp, #-160]!
  stp x19, x20, [sp, #16]
  stp x21, x22, [sp, #32]
  stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64]
  stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x9, sp
  str x9, [x0]
  ldr x9, [x1]
  mov sp, x9
  ldp x19, x20, [sp, #16]
  ldp x21, x22, [sp, #32]
  ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64]
  ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  ldp x29, x9, [sp], #160
  mov x30, xzr
  ret x9
)");

inline void prepare(Context& context, char* stack, size_t size, void (*entry)()) {
  context.top = reinterpret_cast<void**>(stack + size) - 20;
  context.top[0] = nullptr;
  context.top[1] = reinterpret_cast<void*>(entry);
}
#endif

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
