/* Trainers call exit() at the first NaN, and that step is the one worth having. This list is the
 * only state that contexts share. */
#include <pthread.h>
#include <stdlib.h>

#include "inspect/watch/watcher.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct watcher *watchers;
static bool is_registered;

/* It flushes and does not close, as a later exit handler may still call f8s_close. */
static void flush_all(void) {
    pthread_mutex_lock(&lock);
    for (struct watcher *watcher = watchers; watcher; watcher = watcher->next_at_exit) {
        watcher->is_exiting = true;
        if (watcher->inspector.flush(&watcher->inspector) != F8S_OK)
            context_warn(watcher->context, NULL, NULL, "store",
                         "the last step was not stored at exit: %s", f8s_last_error());
    }
    watchers = NULL;
    pthread_mutex_unlock(&lock);
}

/* A forked child has no writer threads, and its parent's steps are not its own to store. */
static void forget_all(void) {
    watchers = NULL;
    pthread_mutex_init(&lock, NULL);
}

static f8s_status add_locked(struct watcher *watcher) {
    if (!is_registered && pthread_atfork(NULL, NULL, forget_all) != 0)
        return FAIL_MEMORY();
    /* Handlers run newest first, and this one must run before that of a GPU's runtime. */
    if ((!is_registered || !watcher->context->device->is_host) && atexit(flush_all) != 0)
        return FAIL_MEMORY();
    is_registered = true;
    watcher->next_at_exit = watchers;
    watchers = watcher;
    return F8S_OK;
}

f8s_status at_exit_add(struct watcher *watcher) {
    pthread_mutex_lock(&lock);
    f8s_status status = add_locked(watcher);
    pthread_mutex_unlock(&lock);
    return status;
}

void at_exit_remove(struct watcher *watcher) {
    pthread_mutex_lock(&lock);
    struct watcher **link = &watchers;
    while (*link && *link != watcher)
        link = &(*link)->next_at_exit;
    if (*link)
        *link = watcher->next_at_exit;
    pthread_mutex_unlock(&lock);
}
