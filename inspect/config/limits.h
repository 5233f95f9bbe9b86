/* Bounds on what a config may cost. Each is far above real use, and docs/config.md states them. */
#pragma once

enum {
    CONFIG_MAX_BYTES = 8 << 20,           /* of a file */
    CONFIG_MAX_EXPANDED_BYTES = 32 << 20, /* with its aliases written out */
    CONFIG_NODE_BYTES = 16,               /* what a node adds to that, beside its text */
    CONFIG_MAX_DEPTH = 32,
    CONFIG_MAX_TAG_DIRECTIVES = 100,
    PATTERN_MAX_STEPS = 100000, /* of backtracking, from one place in a name */
    PATTERN_MAX_KIBIBYTES = 4096
};
