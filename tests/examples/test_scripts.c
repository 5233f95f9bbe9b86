/* The scripts' installer, on a PATH that holds only stand-ins for id, sudo and apt-get. */
#include <stdio.h>

#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/sandbox.h"

static void write_program(const char *name, const char *body) {
    char text[256];
    snprintf(text, sizeof text, "#!/bin/sh\n%s\n", body);
    write_text(name, text);
    assert_int_equal(chmod(name, 0755), 0);
}

static struct outcome install_as(const char *print_user_id) {
    write_program("id", print_user_id);
    write_program("present", "");
    write_program("cat", "exec /bin/cat");
    write_program("env", "exec /usr/bin/env \"$@\"");
    const char *script = "set -eu; source \"$0\"; PATH=$PWD; install_packages "
                         "'one command absent' 'two command present' 'three module absent'";
    const char *helper = SOURCE_DIR "/cmake/packages.sh";
    return RUN("/bin/bash", "-c", script, helper);
}

static void assert_gave_up(struct outcome outcome, const char *reason) {
    assert_int_equal(outcome.status, 1);
    assert_contains(outcome.err, reason);
    assert_contains(outcome.err, "apt-get install one three\n");
}

static void only_what_is_missing_is_installed(void **state) {
    (void)state;
    write_program("apt-get", "echo \"$@\" >>calls");
    assert_int_equal(install_as("echo 0").status, 0);
    assert_contains(read_file("calls", NULL), "--no-install-recommends one three\n");

    assert_int_equal(unlink("calls"), 0);
    write_program("absent", "");
    write_program("pkg-config", "");
    assert_int_equal(install_as("echo 0").status, 0);
    assert_int_not_equal(access("calls", F_OK), 0);
}

static void sudo_is_used_where_it_works(void **state) {
    (void)state;
    write_program("apt-get", "exit 1");
    write_program("sudo", "echo \"$@\" >>calls");
    assert_int_equal(install_as("echo 1000").status, 0);
    assert_contains(read_file("calls", NULL), "one three\n");
}

static void what_cannot_be_installed_is_listed(void **state) {
    (void)state;
    assert_gave_up(install_as("echo 0"), "no apt-get");
    write_program("apt-get", "exit 100");
    assert_gave_up(install_as("echo 0"), "could not install");
    assert_gave_up(install_as("echo 1000"), "needs root");
    write_program("sudo", "exit 1");
    assert_gave_up(install_as("echo 1000"), "needs root");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(only_what_is_missing_is_installed),
        sandboxed_test(sudo_is_used_where_it_works),
        sandboxed_test(what_cannot_be_installed_is_listed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
