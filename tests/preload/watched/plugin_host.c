/* It has no BLAS until it loads the plug-in that it is given, privately, and twice. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    for (int i = 0; i < 2; i++) {
        void *plugin = argc > 1 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
        if (!plugin)
            return 1;
        float (*product)(void);
        *(void **)&product = dlsym(plugin, "plugin_product");
        printf("%g\n", product());
        dlclose(plugin);
    }
    return 0;
}
