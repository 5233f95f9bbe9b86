/* The database's format, as docs/formats.md describes it. */
#pragma once

#include "inspect/store/database.h"

enum {
    APPLICATION_ID = 0x46385343, /* "F8SC" */
    FORMAT_VERSION = 1
};

/* An attempt numbers its statistics, and number N has slot N % SLOT_COUNT of page N / SLOT_COUNT.
 * A track is one page of one tensor, and `samples` has a row for each track and step. Scalars are
 * kept in the same way, on tracks that have no layer. */
enum { SLOT_COUNT = 32 };

/* Creates the tables and views in an empty database, within the caller's transaction. */
f8s_status schema_create(struct database *database);
