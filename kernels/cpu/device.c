#include "kernels/cpu/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/reference/reference.h"

f8s_status cpu_workspace(struct device *device, size_t size, void **memory) {
    struct cpu_device *cpu = (struct cpu_device *)device;
    if (size > cpu->workspace_size) {
        void *larger;
        f8s_status status = device->backend->allocate(device, size, &larger);
        if (status != F8S_OK)
            return status;
        device->backend->release(device, cpu->workspace);
        cpu->workspace = larger;
        cpu->workspace_size = size;
    }
    *memory = cpu->workspace;
    return F8S_OK;
}

static void close_device(struct device *device) {
    device->backend->release(device, ((struct cpu_device *)device)->workspace);
    free(device);
}

const char *cpu_variant(int index) {
    return index == 0 ? "reference" : NULL;
}

f8s_status cpu_device_open(struct device_request *request, struct device **device) {
    if (request->variant[0] && strcmp(request->variant, "reference") != 0) {
        snprintf(request->error, sizeof request->error,
                 "this CPU has no variant \"%s\"; it has reference", request->variant);
        return F8S_ERROR_DEVICE;
    }
    struct cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu) {
        snprintf(request->error, sizeof request->error, "out of memory");
        return F8S_ERROR_MEMORY;
    }
    cpu->backend = reference_backend;
    cpu->backend.close = close_device;
    cpu->backend.gemm = cpu_gemm;
    cpu->device = (struct device){.backend = &cpu->backend, .is_host = true, .layout = F8S_COMPACT};
    snprintf(cpu->device.name, sizeof cpu->device.name, "cpu:reference");
    *device = &cpu->device;
    return F8S_OK;
}
