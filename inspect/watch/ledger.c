#include "inspect/watch/ledger.h"

#include <stdlib.h>

enum { BLOCK_SIZE = 1 << 20 };

static size_t cells_per_block(const struct ledger *ledger) {
    return BLOCK_SIZE / ledger->cell_size;
}

static size_t block_of(const struct ledger *ledger, int cell) {
    return (size_t)cell / cells_per_block(ledger);
}

static size_t offset_of(const struct ledger *ledger, int cell) {
    return (size_t)cell % cells_per_block(ledger) * ledger->cell_size;
}

static size_t bytes_in_use(const struct ledger *ledger, size_t block) {
    if (block < block_of(ledger, ledger->cell_count))
        return cells_per_block(ledger) * ledger->cell_size;
    return offset_of(ledger, ledger->cell_count);
}

f8s_status ledger_take(struct ledger *ledger, int *cell) {
    if (*cell != NO_CELL)
        return F8S_OK;
    if (ledger->vacant.count > 0) {
        *cell = ledger->vacant.items[--ledger->vacant.count];
        return F8S_OK;
    }
    /* Room for every cell to come back, so that giving one back cannot fail. */
    TRY(ARRAY_RESERVE(&ledger->vacant, (size_t)ledger->cell_count + 1));
    if (block_of(ledger, ledger->cell_count) == ledger->blocks.count) {
        void *block;
        TRY(ARRAY_RESERVE(&ledger->blocks, 1));
        TRY(DEVICE_CALL(ledger->device, allocate, BLOCK_SIZE, &block));
        ledger->blocks.items[ledger->blocks.count++] = block;
    }
    *cell = ledger->cell_count++;
    return F8S_OK;
}

void ledger_give_back(struct ledger *ledger, int *cell) {
    if (*cell != NO_CELL)
        ledger->vacant.items[ledger->vacant.count++] = *cell;
    *cell = NO_CELL;
}

void *ledger_address(const struct ledger *ledger, int cell) {
    return ledger->blocks.items[block_of(ledger, cell)] + offset_of(ledger, cell);
}

f8s_status ledger_clear_cell(struct ledger *ledger, int cell) {
    if (cell == NO_CELL)
        return F8S_OK;
    return DEVICE_CALL(ledger->device, zero, ledger_address(ledger, cell), ledger->cell_size);
}

f8s_status ledger_clear(struct ledger *ledger) {
    for (size_t i = 0; i < ledger->blocks.count; i++)
        TRY(DEVICE_CALL(ledger->device, zero, ledger->blocks.items[i], bytes_in_use(ledger, i)));
    return F8S_OK;
}

f8s_status ledger_upload(struct ledger *ledger, const void *host, int first) {
    for (int cell = first; cell < ledger->cell_count;) {
        size_t size = bytes_in_use(ledger, block_of(ledger, cell)) - offset_of(ledger, cell);
        TRY(DEVICE_CALL(ledger->device, write, ledger_address(ledger, cell),
                        (const char *)host + (size_t)cell * ledger->cell_size, size));
        cell += (int)(size / ledger->cell_size);
    }
    return F8S_OK;
}

void ledger_release(struct ledger *ledger) {
    for (size_t i = 0; i < ledger->blocks.count; i++)
        ledger->device->backend->release(ledger->device, ledger->blocks.items[i]);
    free(ledger->blocks.items);
    free(ledger->vacant.items);
}

f8s_status snapshot_take(struct snapshot *snapshot, const struct ledger *ledger) {
    TRY(ARRAY_RESERVE(&snapshot->blocks, ledger->blocks.count));
    for (size_t i = 0; i < ledger->blocks.count; i++) {
        struct snapshot_block block = {0};
        if (ledger->device->is_host)
            block.host = ledger->blocks.items[i];
        else
            TRY(DEVICE_CALL(ledger->device, fetch, ledger->blocks.items[i], bytes_in_use(ledger, i),
                            &block.fetch));
        snapshot->blocks.items[snapshot->blocks.count++] = block;
    }
    return F8S_OK;
}

f8s_status snapshot_poll(struct snapshot *snapshot, const struct ledger *ledger, bool wait,
                         bool *arrived) {
    for (size_t i = 0; i < snapshot->blocks.count; i++) {
        struct snapshot_block *block = &snapshot->blocks.items[i];
        if (!block->host)
            TRY(DEVICE_CALL(ledger->device, fetch_poll, block->fetch, wait, &block->host));
        if (!block->host)
            *arrived = false;
    }
    return F8S_OK;
}

const void *snapshot_cell(const struct snapshot *snapshot, const struct ledger *ledger, int cell) {
    const char *block = snapshot->blocks.items[block_of(ledger, cell)].host;
    return block + offset_of(ledger, cell);
}

void snapshot_drop(struct snapshot *snapshot, const struct ledger *ledger) {
    for (size_t i = 0; i < snapshot->blocks.count; i++)
        if (snapshot->blocks.items[i].fetch)
            ledger->device->backend->fetch_release(ledger->device, snapshot->blocks.items[i].fetch);
    snapshot->blocks.count = 0;
}
