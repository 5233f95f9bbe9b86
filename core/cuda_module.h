/* The CUDA back end is a module that is loaded when a GPU is first asked for, so that the library
 * itself needs no CUDA on the machine. */
#pragma once

#include "kernels/backend.h"

/* Fails with F8S_ERROR_DEVICE, and the reason in request->error, if there is no module, no driver
 * or no such GPU, and with F8S_ERROR_UNSUPPORTED if the GPU is too old. */
f8s_status cuda_device_open(struct device_request *request, struct device **device);
