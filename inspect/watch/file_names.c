/* Where dumps and captures go. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "inspect/watch/watcher.h"

enum { LONGEST_LAYER_PART = 200 }; /* a file's name has 255 bytes */

static bool is_plain(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' ||
           c == '_' || c == '-';
}

/* Any name gives one file name of its own: odd bytes become %XX, and a hash ends a long one. */
static void write_layer_part(const struct layer *layer, char text[LONGEST_LAYER_PART + 24]) {
    int length = 0;
    const char *next = layer->name;
    for (text[0] = '\0'; *next && length < LONGEST_LAYER_PART; next++) {
        bool keeps = is_plain(*next) && (length > 0 || (*next != '.' && *next != '-'));
        length += snprintf(text + length, 4, keeps ? "%c" : "%%%02X", (unsigned char)*next);
    }
    if (*next)
        snprintf(text + length, 18, "~%016" PRIx64, layer->identity);
}

static f8s_status make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            return FAIL(F8S_ERROR_IO, "cannot make the folder %s: %s", path, strerror(errno));
        *slash = '/';
    }
    return F8S_OK;
}

f8s_status file_path_make(const struct watched_layer *layer, const char *directory,
                          const char *suffix, char **path) {
    char name[LONGEST_LAYER_PART + 24];
    write_layer_part(layer->layer, name);
    if (asprintf(path, "%s/rank_%d/iter_%06" PRId64 "/%s_%s.safetensors", directory,
                 layer->watcher->rank, layer->watcher->context->step, name, suffix) < 0) {
        *path = NULL;
        return FAIL_MEMORY();
    }
    return make_folders(*path);
}
