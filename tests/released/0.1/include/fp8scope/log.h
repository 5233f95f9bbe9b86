/* Adding your own numbers and tensors to a run's log. In a context that is not inspected these
 * calls check their arguments and do nothing else. fp8scope.h states the common rules. */
#ifndef FP8SCOPE_LOG_H
#define FP8SCOPE_LOG_H

#include <fp8scope/context.h>
#include <fp8scope/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Logs a number, such as the loss, at this step. NaN and Inf are welcome. A second value of the
 * same name in one step replaces the first. */
f8s_status f8s_log_scalar(f8s_context *context, const char *name, double value);

/* Shows the config a tensor from outside any Linear, as the tensor `role` of a layer called `name`:
 * a norm's F8S_OUTPUT, say. The tensor is only read. The name must not be a Linear's. */
f8s_status f8s_observe(f8s_context *context, const char *name, f8s_role role,
                       const f8s_tensor *tensor);

/* Waits until everything so far is in the database. An unfinished step is stored too, and marked
 * partial until f8s_step completes it. Fails with F8S_ERROR_IO if the database cannot be written.
 */
f8s_status f8s_flush(f8s_context *context);

#ifdef __cplusplus
}
#endif

#endif
