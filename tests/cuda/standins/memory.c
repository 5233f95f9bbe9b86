/* The CUDA runtime: memory and copies.
 *
 * Device memory is one mapping that is inaccessible except while queued work runs. Its addresses
 * are not used again while any allocation lives, and under AddressSanitizer all of it is poisoned
 * but the exact bytes that were asked for. */
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernels/portable.h"
#include "tests/cuda/standins/runtime.h"

#define ARENA_SIZE ((size_t)64 << 30)
enum { ALIGNMENT = 256, PAGE = 1 << 16, GARBAGE = 0xFF, MOST_GARBAGE = 1 << 20 };

struct allocation {
    struct allocation *next;
    char *start;
    size_t size;
    enum cudaMemoryType type;
    int gpu;
};

static char *arena;
static size_t arena_used;
static int unlocks;
static struct allocation *allocations;
static long successes_left = -1;

static void protect(int access) {
    if (arena && mprotect(arena, (size_t)round_up((int64_t)arena_used, PAGE), access) != 0)
        abort();
}

void memory_unlock(void) {
    if (unlocks++ == 0)
        protect(PROT_READ | PROT_WRITE);
}

void memory_lock(void) {
    if (--unlocks == 0)
        protect(PROT_NONE);
}

static struct allocation **find(const void *pointer) {
    struct allocation **link = &allocations;
    while (*link && (uintptr_t)pointer - (uintptr_t)(*link)->start >= (*link)->size)
        link = &(*link)->next;
    return link;
}

static enum cudaMemoryType type_of(const void *pointer) {
    const struct allocation *allocation = *find(pointer);
    return allocation ? allocation->type : cudaMemoryTypeUnregistered;
}

bool standin_is_device_memory(const void *pointer, size_t size) {
    LOCKED;
    const struct allocation *allocation = *find(pointer);
    return allocation && allocation->type == cudaMemoryTypeDevice &&
           size <= (size_t)(allocation->start + allocation->size - (const char *)pointer);
}

void standin_fail_allocation(long successes) {
    successes_left = successes;
}

static void spoil(char *start, size_t size) {
    memory_unlock();
    memset(start, GARBAGE, size < MOST_GARBAGE ? size : MOST_GARBAGE);
    memory_lock();
}

static char *take_device_memory(size_t size) {
    if (!arena) {
        arena =
            mmap(NULL, ARENA_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (arena == MAP_FAILED)
            abort();
    }
    if (size > ARENA_SIZE / 4 || arena_used > ARENA_SIZE / 2)
        return NULL;
    char *start = arena + arena_used;
    size_t taken = (size_t)round_up((int64_t)size, ALIGNMENT) + ALIGNMENT;
    arena_used += taken;
    ASAN_POISON_MEMORY_REGION(start, taken);
    ASAN_UNPOISON_MEMORY_REGION(start, size);
    spoil(start, size);
    return start;
}

/* The pages beyond the garbage go back to the system, or large tests would keep gigabytes. */
static void retire_device_memory(char *start, size_t size) {
    spoil(start, size);
    ASAN_POISON_MEMORY_REGION(start, size);
    int64_t first = round_up(start - arena + MOST_GARBAGE, PAGE);
    int64_t end = (start - arena + (int64_t)size) / PAGE * PAGE;
    if (first < end)
        madvise(arena + first, (size_t)(end - first), MADV_DONTNEED);
}

static cudaError_t allocate(void **pointer, size_t size, enum cudaMemoryType type) {
    LOCKED;
    RUNTIME_TRY(capture_check_unsafe_call());
    if (successes_left >= 0 && successes_left-- == 0)
        return runtime_fail(cudaErrorMemoryAllocation);
    *pointer = NULL;
    if (size == 0)
        return cudaSuccess;
    *pointer = type == cudaMemoryTypeDevice ? take_device_memory(size) : runtime_allocate(size);
    if (!*pointer)
        return runtime_fail(cudaErrorMemoryAllocation);
    struct allocation *allocation = runtime_allocate(sizeof *allocation);
    *allocation = (struct allocation){allocations, *pointer, size, type, runtime_current_gpu()};
    allocations = allocation;
    runtime_counts.allocations++;
    runtime_counts.live++;
    return cudaSuccess;
}

static cudaError_t release(void *pointer, enum cudaMemoryType type) {
    LOCKED;
    if (!pointer)
        return cudaSuccess;
    struct allocation **link = find(pointer);
    struct allocation *allocation = *link;
    if (!allocation || allocation->start != pointer || allocation->type != type)
        return runtime_fail(cudaErrorInvalidValue);
    RUNTIME_TRY(streams_finish());
    if (type == cudaMemoryTypeDevice)
        retire_device_memory(pointer, allocation->size);
    else
        free(pointer);
    *link = allocation->next;
    free(allocation);
    runtime_counts.live--;
    if (!allocations && arena) {
        madvise(arena, arena_used, MADV_DONTNEED);
        arena_used = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    return allocate(devPtr, size, cudaMemoryTypeDevice);
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    return allocate(ptr, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *devPtr) {
    return release(devPtr, cudaMemoryTypeDevice);
}

cudaError_t cudaFreeHost(void *ptr) {
    return release(ptr, cudaMemoryTypeHost);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    LOCKED;
    const struct allocation *allocation = *find(ptr);
    *attributes = (struct cudaPointerAttributes){
        .type = type_of(ptr), .device = allocation ? allocation->gpu : cudaInvalidDeviceId};
    return cudaSuccess;
}

struct transfer {
    void *to;
    const void *from; /* NULL: fill with `value` */
    size_t size;
    int value;
};

static void run_transfer(const void *closure) {
    const struct transfer *transfer = closure;
    if (transfer->from)
        memcpy(transfer->to, transfer->from, transfer->size);
    else
        memset(transfer->to, transfer->value, transfer->size);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    struct transfer transfer = {devPtr, NULL, count, value};
    if (!standin_is_device_memory(devPtr, count))
        return runtime_fail(cudaErrorInvalidValue);
    return stream_submit_copy(stream, cudaMemcpyDeviceToDevice, run_transfer, &transfer,
                              sizeof transfer);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    LOCKED;
    bool to_device = type_of(dst) == cudaMemoryTypeDevice;
    bool from_device = type_of(src) == cudaMemoryTypeDevice;
    bool pageable =
        type_of(dst) == cudaMemoryTypeUnregistered || type_of(src) == cudaMemoryTypeUnregistered;
    enum cudaMemcpyKind actual = (enum cudaMemcpyKind)(to_device + 2 * from_device);
    if (count == 0)
        return cudaSuccess;
    if ((kind != cudaMemcpyDefault && kind != actual) ||
        (to_device && !standin_is_device_memory(dst, count)) ||
        (from_device && !standin_is_device_memory(src, count)))
        return runtime_fail(cudaErrorInvalidValue);
    if (pageable && stream_is_capturing(stream))
        return runtime_fail(cudaErrorStreamCaptureUnsupported);

    struct transfer transfer = {dst, src, count, 0};
    RUNTIME_TRY(stream_submit_copy(stream, actual, run_transfer, &transfer, sizeof transfer));
    return pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    RUNTIME_TRY(cudaMemcpyAsync(dst, src, count, kind, NULL));
    return cudaStreamSynchronize(NULL);
}
