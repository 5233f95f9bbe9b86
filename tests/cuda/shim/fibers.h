/* Fibers: threads that run only when they are resumed, and until they yield. */
#pragma once

struct fiber;

/* `entry` never returns, and a fiber is never freed. Aborts if there is no memory. */
struct fiber *fiber_create(void (*entry)(void));

/* Not from another fiber, and from one thread at a time. */
void fiber_resume(struct fiber *fiber);
void fiber_yield(void);
