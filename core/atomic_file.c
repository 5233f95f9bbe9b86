#include "core/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"

static f8s_status cannot_write(const char *path) {
    return FAIL(F8S_ERROR_IO, "cannot write %s: %s", path, strerror(errno));
}

/* Unlike mkstemp, this lets the umask decide who may read the file. */
static f8s_status create_temporary(struct atomic_file *file) {
    for (unsigned attempt = 0;; attempt++) {
        char *name;
        if (asprintf(&name, "%s.%ld-%u.tmp", file->path, (long)getpid(), attempt) < 0)
            return FAIL_MEMORY();
        file->descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file->descriptor >= 0) {
            file->temporary = name;
            return F8S_OK;
        }
        f8s_status status = errno == EEXIST ? F8S_OK : cannot_write(file->path);
        free(name);
        TRY(status);
    }
}

f8s_status atomic_file_open(struct atomic_file *file, const char *path) {
    *file = (struct atomic_file){0};
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return FAIL(F8S_ERROR_IO, "cannot write %s: it is not a regular file", path);
    file->path = exists ? realpath(path, NULL) : strdup(path);
    if (!file->path)
        return errno == ENOMEM ? FAIL_MEMORY() : cannot_write(path);

    f8s_status status = create_temporary(file);
    if (status != F8S_OK)
        atomic_file_discard(file);
    else if (exists)
        fchmod(file->descriptor, old.st_mode & 0777); /* not every file system has permissions */
    return status;
}

f8s_status atomic_file_write(const struct atomic_file *file, uint64_t offset, const void *bytes,
                             size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(file->descriptor, (const char *)bytes + done, size - done,
                                 (off_t)(offset + done));
        if (written >= 0)
            done += (size_t)written;
        else if (errno != EINTR)
            return cannot_write(file->path);
    }
    return F8S_OK;
}

/* Makes a rename outlast a power cut, where the file system can. It overwrites `path`. */
static void sync_folder_of(char *path) {
    int folder = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
}

static void close_file(struct atomic_file *file) {
    if (file->temporary)
        close(file->descriptor);
    free(file->temporary);
    free(file->path);
    *file = (struct atomic_file){0};
}

f8s_status atomic_file_commit(struct atomic_file *file) {
    if (fsync(file->descriptor) != 0 || rename(file->temporary, file->path) != 0) {
        f8s_status status = cannot_write(file->path);
        atomic_file_discard(file);
        return status;
    }
    sync_folder_of(file->path);
    close_file(file);
    return F8S_OK;
}

void atomic_file_discard(struct atomic_file *file) {
    if (file->temporary)
        unlink(file->temporary);
    close_file(file);
}

f8s_status atomic_file_spare(const char *input, const char *output) {
    struct stat a, b;
    if (stat(input, &a) == 0 && stat(output, &b) == 0 && a.st_dev == b.st_dev &&
        a.st_ino == b.st_ino)
        return FAIL(F8S_ERROR_ARGUMENT, "%s is the input; choose another output", output);
    return F8S_OK;
}
