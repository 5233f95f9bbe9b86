#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[MESSAGE_SIZE];

void error_set(const char *format, ...) {
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
}

const char *f8s_last_error(void) {
    return last_error;
}

const char *f8s_version(void) {
    return FP8SCOPE_VERSION;
}
