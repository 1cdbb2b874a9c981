/* Prints what each kernel makes of spans of its input, for a CPU that has no Python at hand.
 * Arguments: the lengths. Each is summed at every alignment, with and without copying. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "crc32c.h"

static uint8_t data[1 << 18], copy[1 << 18];

int main(int argc, char **argv)
{
    printf("%s\n", crc_init()->name);
    if (!fread(data, 1, sizeof data, stdin))
        return 1;
    for (const struct crc_kernel *kernel = crc_kernels; kernel->name; kernel++)
        for (int i = 1; i < argc && kernel->usable(); i++)
            for (size_t start = 0, size = strtoul(argv[i], NULL, 10); start < 16; start++) {
                const uint32_t sum = ~kernel->sum(0xFFFFFFFF, data + start, size);
                memset(copy, 0, size + 1);
                const uint32_t copied = ~kernel->copy(0xFFFFFFFF, data + start, size, copy + 1);
                const int same = !memcmp(copy + 1, data + start, size);
                printf("%s %zu %zu %u %u %d\n", kernel->name, start, size, sum, copied, same);
            }
    return 0;
}
