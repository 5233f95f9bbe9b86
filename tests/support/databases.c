#include "tests/support/databases.h"

#include <math.h>
#include <sqlite3.h>
#include <string.h>

#include "tests/support/check.h"

static sqlite3_stmt *read_statistics(const char *path, const char *condition) {
    sqlite3 *database;
    sqlite3_stmt *rows;
    assert_int_equal(sqlite3_open_v2(path, &database, SQLITE_OPEN_READONLY, NULL), SQLITE_OK);
    char *query =
        sqlite3_mprintf("SELECT printf('step %%d, %%s %%s %%s', step, layer, tensor, stat), "
                        "value FROM stats WHERE %s ORDER BY 1",
                        condition);
    assert_int_equal(sqlite3_prepare_v2(database, query, -1, &rows, NULL), SQLITE_OK);
    sqlite3_free(query);
    return rows;
}

static void close_statistics(sqlite3_stmt *rows) {
    sqlite3 *database = sqlite3_db_handle(rows);
    sqlite3_finalize(rows);
    sqlite3_close(database);
}

void assert_same_statistics_where(const char *actual, const char *expected, const char *condition,
                                  double tolerance) {
    sqlite3_stmt *a = read_statistics(actual, condition);
    sqlite3_stmt *b = read_statistics(expected, condition);
    int count = 0;
    for (; sqlite3_step(b) == SQLITE_ROW; count++) {
        const char *name = (const char *)sqlite3_column_text(b, 0);
        if (sqlite3_step(a) != SQLITE_ROW)
            fail_msg("%s is missing", name);
        assert_string_equal((const char *)sqlite3_column_text(a, 0), name);
        assert_int_equal(sqlite3_column_type(a, 1), sqlite3_column_type(b, 1));
        double x = sqlite3_column_double(a, 1), y = sqlite3_column_double(b, 1);
        double scale = strstr(name, " mean") ? fmax(fabs(y), 1) : fabs(y); /* a sum that cancels */
        if (x != y && !(fabs(x - y) <= tolerance * scale))
            fail_msg("%s is %.9g, not %.9g", name, x, y);
    }
    assert_int_equal(sqlite3_step(a), SQLITE_DONE);
    assert_true(count > 0);
    close_statistics(a);
    close_statistics(b);
}
