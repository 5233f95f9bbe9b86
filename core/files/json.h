/* JSON from a file that nobody has vouched for. */
#pragma once

#include <jansson.h>

#include <fp8scope/status.h>

/* A tree takes far more memory than its text, so both are limited before parsing. Jansson itself
 * limits nesting, to 2048 levels. */
enum { JSON_MAX_BYTES = 64 << 20, JSON_MAX_VALUES = 2000000 };
f8s_status json_check_limits(const char *text, size_t size);

/* Parses an object in which no key is repeated. Release it with json_decref. */
f8s_status json_parse_object(const char *text, size_t size, json_t **object);

/* Compact text, which the caller frees; NULL without memory. */
char *json_text(const json_t *value);

/* Why a parse or an unpack failed: F8S_ERROR_MEMORY, or F8S_ERROR_FORMAT with Jansson's words. */
f8s_status json_failure(const json_error_t *error);
