/* LogOutliers: the few values that set the scale for all the others. */
#include <stdio.h>

#include <fp8scope/feature.h>

static const f8s_parameter top = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_INTEGER,
    .name = "top",
    .help = "how many rows and channels to name",
    .fallback = "4",
    .minimum = 1,
    .maximum = 4,
};

static const f8s_parameter *const parameters[] = {&top, NULL};

static f8s_status log_place(const f8s_site *site, int place) {
    static const char *const ranked[] = {"top_row", "top_row_amax", "top_channel",
                                         "top_channel_amax", NULL};
    f8s_status status = F8S_OK;
    for (int i = 0; status == F8S_OK && ranked[i]; i++) {
        char runner_up[32];
        snprintf(runner_up, sizeof runner_up, "%s_%d", ranked[i], place);
        status = site->services->log_statistic(site, place == 1 ? ranked[i] : runner_up);
    }
    return status;
}

static f8s_status watch(const f8s_site *site) {
    static const char *const overall[] = {"top_channel_ratio", "kurtosis", "dead_blocks%",
                                          "dead_blocks%_columnwise", NULL};
    f8s_status status = F8S_OK;
    for (int i = 0; status == F8S_OK && overall[i]; i++)
        status = site->services->log_statistic(site, overall[i]);
    int places = (int)site->services->number(site, top.name);
    for (int place = 1; status == F8S_OK && place <= places; place++)
        status = log_place(site, place);
    return status;
}

const f8s_feature log_outliers_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_TENSOR,
    .name = "LogOutliers",
    .help = "Logs the largest rows and channels, kurtosis, and blocks whose scale has died",
    .parameters = parameters,
    .watch = watch,
};
