#include <stdio.h>

#include <fp8scope/status.h>

int main(void) {
    printf("fp8scope %s\n", f8s_version());
    return 0;
}
