#include "tests/cuda/shim/fibers.h"

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { STACK_SIZE = 256 << 10 };

/* AddressSanitizer has to be told of each change of stack. Without it these are NULL. */
// NOLINTBEGIN(bugprone-reserved-identifier)
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **saved, const void *stack,
                                                          size_t size);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *saved, const void **stack,
                                                           size_t *size);
// NOLINTEND(bugprone-reserved-identifier)

struct fiber {
#ifdef __x86_64__
    void *stack_pointer;
#else
    ucontext_t context;
#endif
    const void *stack;
    size_t stack_size;
    void (*entry)(void);
};

static struct fiber resumer;
static struct fiber *running;

#ifdef __x86_64__

/* swapcontext() makes a system call, and is 30 times slower than this. */
void fiber_swap_stacks(void **save, void *load);
__asm__(".pushsection .text\n"
        "fiber_swap_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "ret\n"
        ".popsection");

static void swap(struct fiber *from, struct fiber *to) {
    fiber_swap_stacks(&from->stack_pointer, to->stack_pointer);
}

/* As if start() had been called, and was about to be returned to with six registers saved. */
static void prepare(struct fiber *fiber, char *stack, void (*start)(void)) {
    uintptr_t *return_address = (uintptr_t *)(stack + fiber->stack_size) - 2;
    *return_address = (uintptr_t)start;
    fiber->stack_pointer = return_address - 6;
}

#else

static void swap(struct fiber *from, struct fiber *to) {
    swapcontext(&from->context, &to->context);
}

static void prepare(struct fiber *fiber, char *stack, void (*start)(void)) {
    getcontext(&fiber->context);
    fiber->context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = fiber->stack_size};
    makecontext(&fiber->context, start, 0);
}

#endif

static void arrive(void *saved, struct fiber *from) {
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(saved, &from->stack, &from->stack_size);
}

static void switch_between(struct fiber *from, struct fiber *to) {
    void *saved = NULL;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&saved, to->stack, to->stack_size);
    swap(from, to);
    arrive(saved, to);
}

static void start(void) {
    arrive(NULL, &resumer);
    running->entry();
}

struct fiber *fiber_create(void (*entry)(void)) {
    static size_t created;
    struct fiber *fiber = calloc(1, sizeof *fiber);
    char *stack =
        mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!fiber || stack == MAP_FAILED)
        abort();
    fiber->stack = stack;
    fiber->stack_size =
        STACK_SIZE - created++ % 256 * 320; /* so that the tops share no cache set */
    fiber->entry = entry;
    prepare(fiber, stack, start);
    return fiber;
}

void fiber_resume(struct fiber *fiber) {
    running = fiber;
    switch_between(&resumer, fiber);
}

void fiber_yield(void) {
    switch_between(running, &resumer);
}
