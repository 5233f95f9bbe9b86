#include "core/device.h"

f8s_status buffer_reserve(struct device *device, struct buffer *buffer, size_t size) {
    if (buffer->memory && size <= buffer->capacity)
        return F8S_OK;
    void *memory;
    TRY(DEVICE_CALL(device, allocate, size > 0 ? size : 1, &memory));
    buffer_release(device, buffer);
    *buffer = (struct buffer){memory, size};
    return F8S_OK;
}

void buffer_release(struct device *device, struct buffer *buffer) {
    if (buffer->memory)
        device->backend->release(device, buffer->memory);
    *buffer = (struct buffer){0};
}
