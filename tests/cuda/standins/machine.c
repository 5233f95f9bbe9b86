/* The CUDA runtime: GPUs and errors. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/cuda/standins/runtime.h"

enum { MULTIPROCESSORS = 3 }; /* few, as the kernels run on fibers */

struct standin_counts runtime_counts;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct standin_machine machine = {1, 90, CUDART_VERSION};
static _Thread_local int current_gpu;
static _Thread_local cudaError_t last_error;

__attribute__((constructor)) static void read_environment(void) {
    const char *capability = getenv("STANDIN_GPU");
    if (capability)
        machine.capability = (int)strtol(capability, NULL, 10);
}

int runtime_lock(void) {
    return pthread_mutex_lock(&lock);
}

void runtime_unlock(const int *locked) {
    (void)locked;
    pthread_mutex_unlock(&lock);
}

void *runtime_allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory)
        abort();
    return memory;
}

void standin_set_machine(struct standin_machine chosen) {
    machine = chosen;
    current_gpu = 0;
}

int standin_capability(void) {
    return machine.capability;
}

struct standin_counts standin_counts(void) {
    LOCKED;
    return runtime_counts;
}

int runtime_current_gpu(void) {
    return current_gpu;
}

cudaError_t runtime_fail(cudaError_t error) {
    return last_error = error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    static _Thread_local char text[32];
    snprintf(text, sizeof text, "CUDA error %d", (int)error);
    return error == cudaErrorMemoryAllocation ? "out of memory" : text;
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    *driverVersion = machine.driver_version;
    return cudaSuccess;
}

static cudaError_t check_gpu(int device) {
    if (machine.driver_version / 1000 < CUDART_VERSION / 1000)
        return runtime_fail(cudaErrorInsufficientDriver);
    if (machine.gpus == 0)
        return runtime_fail(cudaErrorNoDevice);
    return device >= 0 && device < machine.gpus ? cudaSuccess
                                                : runtime_fail(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDeviceCount(int *count) {
    RUNTIME_TRY(check_gpu(0));
    *count = machine.gpus;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    RUNTIME_TRY(check_gpu(0));
    *device = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    RUNTIME_TRY(check_gpu(device));
    current_gpu = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    RUNTIME_TRY(check_gpu(device));
    *prop = (struct cudaDeviceProp){.name = "stand-in",
                                    .major = machine.capability / 10,
                                    .minor = machine.capability % 10,
                                    .multiProcessorCount = MULTIPROCESSORS};
    return cudaSuccess;
}
