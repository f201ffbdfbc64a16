/* gpu_read DEVICE METHOD OUTPUT FILE OFFSET LENGTH: reads one range as a user of the C library
 * would, writes it to OUTPUT, and prints the report. A GPU must be the fake one. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "ckptfs_gpu.h"

static void *address_on(int device, void *memory)
{
    if (device == CKPTFS_GPU_HOST)
        return memory;
    void *fake = dlopen(getenv("CKPTFS_GPU_CUFILE"), RTLD_NOW);
    void *(*convert)(void *) = dlsym(fake, "fake_cuda_device_address");
    return convert ? convert(memory) : NULL;
}

static void print_report(const struct ckptfs_gpu_report *report)
{
    printf("cufile=%ju\ndirect=%ju\nbuffered=%ju\nborrowed=%ju\n", report->cufile_bytes,
           report->direct_bytes, report->buffered_bytes, report->borrowed_files);
    printf("why_not_cufile=%s\nwhy_not_borrowed=%s\n", report->why_not_cufile.message,
           report->why_not_borrowed.message);
}

int main(int count, char **words)
{
    if (count != 7)
        return 2;
    struct ckptfs_gpu_options options = {.device = (int)strtol(words[1], NULL, 10),
                                         .method = strtol(words[2], NULL, 10),
                                         .threads = 4,
                                         .buffer_bytes = 1 << 20};
    struct ckptfs_gpu_range range = {.fd = open(words[4], O_RDONLY),
                                     .offset = strtoull(words[5], NULL, 10),
                                     .length = strtoull(words[6], NULL, 10)};
    struct ckptfs_gpu_loader *loader;
    struct ckptfs_gpu_report report;
    struct ckptfs_gpu_error error;
    char *bytes = malloc(range.length);
    int rc = ckptfs_gpu_open(&options, &loader, &error);
    if (rc == 0) {
        range.destination = address_on(options.device, bytes);
        rc = ckptfs_gpu_read(loader, &range, 1, NULL, NULL, &report, &error);
    }
    ckptfs_gpu_close(loader);

    FILE *output = rc == 0 ? fopen(words[3], "w") : NULL;
    if (output) {
        fwrite(bytes, 1, range.length, output);
        fclose(output);
        print_report(&report);
    } else if (rc < 0) {
        printf("errno=%d\nerror=%s\n", -rc, error.message);
    }
    free(bytes);
    return rc == 0 && !output;
}
