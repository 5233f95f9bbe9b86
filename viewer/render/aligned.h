/* Lays out a page of a table for the terminal, and loses nothing to make it fit: sentences move
 * below their row, long names wrap, and columns that are still left over get a block of their own.
 */
#pragma once

#include "viewer/render/table.h"

f8s_status aligned_write(const struct table *table);
