/* The `watch` of a feature that logs whichever statistics its parameter `stats` lists. */
#pragma once

#include <fp8scope/feature.h>

static inline f8s_status log_listed_statistics(const f8s_site *site) {
    f8s_status status = F8S_OK;
    const char *name;
    for (int i = 0; status == F8S_OK && (name = site->services->text(site, "stats", i)); i++)
        status = site->services->log_statistic(site, name);
    return status;
}
