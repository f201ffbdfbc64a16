/* The whole library on plain files and the fake device. */
#include "unit.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fake_cuda.h"
#include "storage.h"
#include "support.h"

#define FILES 3
#define FILE_BYTES ((size_t)100003)
#define RANGES 24
#define THREADS ((size_t)3)
#define BUFFER (4 * ALIGNMENT)
#define STREAM ((cudaStream_t)0x51)
#define GUARD 0x5a

static int files[FILES];
static char contents[FILES][FILE_BYTES];
static struct ckptfs_gpu_range ranges[RANGES];
static uint64_t total;
/* Each has a guard byte at either end. */
static char landed[RANGES][FILE_BYTES + 2];
static struct ckptfs_gpu_report report;
static struct ckptfs_gpu_details details;
static struct ckptfs_gpu_error error;
static int cancel;
static int descriptors;

/* The linker sends the library's calls here. */
static bool has_nvidia_fs, has_its_device;
static enum {
    READS_WORK,
    READS_STUTTER,
    DIRECT_FAILS,
    READS_FAIL,
    FILE_SHRINKS,
    READS_CANCEL
} disk;
static struct storage storage;
static bool first_file_opens_late;
static atomic_uint reads;
static atomic_bool others_went_on;

static void await_other_readers(void)
{
    for (int tries = 0; tries < 10000 && reads < THREADS; tries++)
        usleep(1000);
    others_went_on = reads >= THREADS;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
struct storage __wrap_storage_of(int fd);
int __wrap_access(const char *path, int mode);
ssize_t __wrap_pread64(int fd, void *buffer, size_t length, off_t offset);
ssize_t __real_pread64(int fd, void *buffer, size_t length, off_t offset);

struct storage __wrap_storage_of(int fd)
{
    if (first_file_opens_late && fd == files[0])
        await_other_readers();
    return storage;
}

int __wrap_access(const char *path, int mode)
{
    bool exists = has_nvidia_fs && (has_its_device || strcmp(path, "/dev/nvidia-fs0") != 0);
    return exists && mode == F_OK ? 0 : -1;
}

ssize_t __wrap_pread64(int fd, void *buffer, size_t length, off_t offset)
{
    unsigned calls = reads++;
    bool late = offset > (off_t)FILE_BYTES / 2;
    if (disk == READS_CANCEL)
        __atomic_store_n(&cancel, 1, __ATOMIC_RELAXED);
    if (disk == FILE_SHRINKS && late)
        return 0;
    errno = disk == READS_STUTTER ? EINTR : EIO;
    if ((disk == READS_STUTTER && calls % 2) || (disk == READS_FAIL && late) ||
        (disk == DIRECT_FAILS && fcntl(fd, F_GETFL) & O_DIRECT))
        return -1;
    return __real_pread64(fd, buffer, disk == READS_STUTTER ? ALIGNMENT : length, offset);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static int count_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    int count = 0;
    while (directory && readdir(directory))
        count++;
    return directory && closedir(directory) == 0 ? count : -1;
}

static int make_files(void **state)
{
    (void)state;
    const char *scratch = getenv("CKPTFS_SCRATCH_DIR");
    for (int f = 0; f < FILES; f++) {
        for (size_t i = 0; i < FILE_BYTES; i++)
            contents[f][i] = (char)roll(256);
        files[f] = open(scratch ? scratch : "/var/tmp", O_TMPFILE | O_RDWR, 0600);
        if (write(files[f], contents[f], FILE_BYTES) != FILE_BYTES || fsync(files[f]) < 0)
            return -1;
    }
    descriptors = count_descriptors();
    return 0;
}

static int reset(void **state)
{
    (void)state;
    setenv("CKPTFS_GPU_CUDART", FAKE_CUDA, true);
    setenv("CKPTFS_GPU_CUFILE", FAKE_CUDA, true);
    fake_cuda = (struct fake_cuda){.driver_version = 13000};
    has_nvidia_fs = has_its_device = true;
    storage = (struct storage){1 << CU_FILE_NVME_SUPPORTED, NULL};
    first_file_opens_late = false;
    disk = READS_WORK;
    cancel = 0;
    total = 0;
    /* Each file whole, then its last byte, then anything. */
    for (size_t i = 0; i < RANGES; i++) {
        size_t offset = i < FILES ? 0 : i / FILES == 1 ? FILE_BYTES - 1 : roll(FILE_BYTES);
        size_t length = i / FILES < 2 ? FILE_BYTES - offset : roll(FILE_BYTES - offset) >> roll(12);
        ranges[i] = (struct ckptfs_gpu_range){files[i % FILES], offset, length, NULL};
        total += length;
    }
    return 0;
}

static int open_loader(int device, enum ckptfs_gpu_method method, struct ckptfs_gpu_loader **loader)
{
    error = (struct ckptfs_gpu_error){""};
    return ckptfs_gpu_open(&(struct ckptfs_gpu_options){device, method, THREADS, BUFFER}, loader,
                           &error);
}

/* After a success, checks every byte. */
static int read_ranges(struct ckptfs_gpu_loader *loader, int device)
{
    for (size_t i = 0; i < RANGES; i++) {
        memset(landed[i], GUARD, ranges[i].length + 2);
        ranges[i].destination =
            device == CKPTFS_GPU_HOST ? landed[i] + 1 : fake_cuda_device_address(landed[i] + 1);
    }
    int rc = ckptfs_gpu_read(loader, ranges, RANGES, STREAM, &cancel, &report, &error);
    details = *ckptfs_gpu_details(loader);
    for (size_t i = 0; rc == 0 && i < RANGES; i++) {
        assert_true(
            memcmp(landed[i] + 1, contents[i % FILES] + ranges[i].offset, ranges[i].length) == 0);
        assert_true(landed[i][0] == GUARD && landed[i][ranges[i].length + 1] == GUARD);
    }
    if (rc == 0)
        assert_int_equal(report.cufile_bytes + report.direct_bytes + report.buffered_bytes, total);
    return rc;
}

static void close_loader(struct ckptfs_gpu_loader *loader)
{
    ckptfs_gpu_close(loader);
    assert_int_equal(fake_cuda.live, 0);
    assert_int_equal(fake_cuda.unread_errors, 0);
    assert_int_equal(count_descriptors(), descriptors);
}

static int load(int device, enum ckptfs_gpu_method method)
{
    struct ckptfs_gpu_loader *loader;
    int rc = open_loader(device, method, &loader);
    if (rc == 0)
        rc = read_ranges(loader, device);
    close_loader(loader);
    return rc;
}

static void assert_says(const struct ckptfs_gpu_error *text, const char *part)
{
    if (!strstr(text->message, part))
        assert_string_equal(text->message, part);
}

static void inject(const char *function, int countdown, bool keeps_failing)
{
    fake_cuda.failing = function;
    fake_cuda.countdown = countdown;
    fake_cuda.keeps_failing = keeps_failing;
    fake_cuda.faults = 0;
}

static void empty_page_cache(void)
{
    for (int f = 0; f < FILES; f++)
        assert_int_equal(posix_fadvise(files[f], 0, 0, POSIX_FADV_DONTNEED), 0);
}

static void each_method_takes_its_path(void **state)
{
    (void)state;
    assert_int_equal(load(1, CKPTFS_GPU_CUFILE), 0);
    assert_int_equal(report.cufile_bytes, total);
    assert_true(report.cufile_may_dma && !*report.why_not_cufile.message);
    assert_int_equal(report.files, FILES);
    assert_true(fake_cuda.device == 1 && fake_cuda.stream == STREAM);
    for (int device = CKPTFS_GPU_HOST; device <= 0; device++) {
        assert_int_equal(load(device, CKPTFS_GPU_DIRECT), 0);
        assert_int_equal(report.direct_bytes, total);
        assert_int_equal(load(device, CKPTFS_GPU_BUFFERED), 0);
        assert_int_equal(report.buffered_bytes, total);
        assert_false(report.cufile_may_dma);
    }
}

static void auto_uses_the_page_cache_then_dma_then_direct_reads(void **state)
{
    (void)state;
    assert_int_equal(load(0, CKPTFS_GPU_BUFFERED), 0);
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), 0);
    assert_int_equal(report.buffered_bytes, total);
    assert_says(&report.why_not_cufile, "page cache");

    /* The kernel may keep a page that it was asked to drop, so the counts below are not exact. */
    empty_page_cache();
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), 0);
    assert_true(report.cufile_bytes > 0 && report.cufile_may_dma);
    fake_cuda.compatibility_mode = true;
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), 0);
    assert_true(report.cufile_bytes == 0 && report.direct_bytes > 0);
    fake_cuda.compatibility_mode = has_nvidia_fs = false;
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), 0);
    assert_true(report.cufile_bytes == 0 && report.direct_bytes > 0);
}

static void compatibility_mode_is_not_reported_as_dma(void **state)
{
    (void)state;
    fake_cuda.compatibility_mode = true;
    assert_int_equal(load(0, CKPTFS_GPU_CUFILE), 0);
    assert_int_equal(report.cufile_bytes, total);
    assert_false(report.cufile_may_dma);
}

static void dma_is_judged_for_the_files_own_storage(void **state)
{
    (void)state;
    storage = (struct storage){0, "it is a floppy"};
    empty_page_cache();
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), 0);
    assert_int_equal(report.cufile_bytes, 0);
    assert_int_equal(load(0, CKPTFS_GPU_CUFILE), 0);
    assert_true(report.cufile_bytes == total && !report.cufile_may_dma);
    inject("cuFileHandleRegister", 1, true);
    assert_int_equal(load(0, CKPTFS_GPU_CUFILE), 0);
    assert_says(&report.why_not_cufile, "floppy");
}

static void a_slow_start_holds_up_one_reader(void **state)
{
    (void)state;
    for (int slow = 0; slow < 2; slow++) {
        first_file_opens_late = slow == 0;
        fake_cuda.while_starting = slow == 1 ? await_other_readers : NULL;
        has_nvidia_fs = slow == 1;
        reads = 0;
        others_went_on = false;
        empty_page_cache();
        assert_int_equal(load(0, CKPTFS_GPU_AUTO), 0);
        assert_true(others_went_on);
    }
}

static void rows_arrive_packed_and_their_gaps_are_not_read(void **state)
{
    (void)state;
    for (int round = 0; round < 600; round++) {
        int device = round % 2 - 1;
        struct ckptfs_gpu_rows rows = {
            .fd = files[0], .offset = roll(5000), .length = 1 + roll((size_t)2 << roll(15))};
        rows.stride = rows.length + roll((size_t)2 << roll(15));
        rows.count = roll((FILE_BYTES - rows.offset - rows.length) / rows.stride + 2);
        size_t size = rows.count * rows.length;
        memset(landed[0], GUARD, size + 1);
        rows.destination = device < 0 ? landed[0] : fake_cuda_device_address(landed[0]);
        struct ckptfs_gpu_loader *loader;
        assert_int_equal(open_loader(device, (enum ckptfs_gpu_method)roll(4), &loader), 0);
        assert_int_equal(ckptfs_gpu_read_rows(loader, &rows, 1, STREAM, NULL, &report, &error), 0);
        for (size_t row = 0; row < rows.count; row++)
            assert_true(memcmp(landed[0] + row * rows.length,
                               contents[0] + rows.offset + row * rows.stride, rows.length) == 0);
        assert_int_equal(landed[0][size], GUARD);
        uint64_t padding = 2 * ALIGNMENT * (rows.count + size / BUFFER);
        bool exact = report.buffered_bytes == size && rows.stride >= rows.length + ALIGNMENT &&
                     rows.count > 1;
        assert_in_range(ckptfs_gpu_details(loader)->read_bytes, size, size + (exact ? 0 : padding));

        const struct ckptfs_gpu_rows wrong[] = {{files[0], 0, 2, landed, 2, 1},
                                                {files[0], 0, 1, landed, 2, FILE_BYTES},
                                                {files[0], 0, 1, landed, 3, UINT64_C(1) << 63}};
        for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
            assert_int_equal(ckptfs_gpu_read_rows(loader, &wrong[i], 1, NULL, NULL, NULL, NULL),
                             i == 0 ? -EINVAL : -ENODATA);
        close_loader(loader);
    }
}

static void any_failure_of_cufile_falls_back(void **state)
{
    (void)state;
    const char *calls[] = {"cuFileDriverOpen",     "cuFileDriverGetProperties",
                           "cuFileHandleRegister", "cuFileBufRegister",
                           "cuFileRead",           "cudaMalloc"};
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        inject(calls[i], 1, true);
        assert_int_equal(load(0, CKPTFS_GPU_CUFILE), 0);
        assert_int_equal(report.direct_bytes, total);
        assert_false(report.cufile_may_dma);
        assert_says(&report.why_not_cufile, calls[i][2] == 'F' ? calls[i] : "GPU memory");
    }
    const long results[] = {-1, -5030, 100};
    for (size_t i = 0; i < sizeof results / sizeof *results; i++) {
        inject("cuFileRead", 2, false);
        fake_cuda.read_result = results[i];
        assert_int_equal(load(0, CKPTFS_GPU_CUFILE), 0);
        assert_true(report.cufile_bytes > 0 && report.direct_bytes > 0);
    }
    has_its_device = false;
    assert_int_equal(load(0, CKPTFS_GPU_CUFILE), 0);
    assert_says(&report.why_not_cufile, "/dev/nvidia-fs0 is missing");
    has_its_device = true;
    setenv("CKPTFS_GPU_CUFILE", "/nowhere/libcufile.so", true);
    assert_int_equal(load(0, CKPTFS_GPU_CUFILE), 0);
    assert_says(&report.why_not_cufile, "/nowhere/libcufile.so");
}

/* Fails call 1, then call 2, and so on, once and from then on. */
static void no_failure_leaks_or_gives_wrong_bytes(void **state)
{
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        int call = 0, failures = 0;
        do {
            inject(NULL, ++call, variant & 1);
            struct ckptfs_gpu_loader *loader;
            int rc = open_loader(0, variant & 2 ? CKPTFS_GPU_CUFILE : CKPTFS_GPU_BUFFERED, &loader);
            if (rc == 0)
                rc = read_ranges(loader, 0);
            assert_true(rc == 0 || *error.message);
            failures += rc < 0;
            fake_cuda.countdown = 0;
            if (rc < 0 && loader && call % 8 == 0)
                assert_int_equal(read_ranges(loader, 0), 0);
            close_loader(loader);
        } while (fake_cuda.faults > 0);
        assert_true(failures > RANGES);
    }
}

static void the_ring_is_bounded(void **state)
{
    (void)state;
    struct ckptfs_gpu_loader *loader;
    assert_int_equal(open_loader(0, CKPTFS_GPU_BUFFERED, &loader), 0);
    for (int round = 0; round < 20; round++)
        assert_int_equal(read_ranges(loader, 0), 0);
    assert_int_equal(fake_cuda.pinned_bytes, 2 * THREADS * BUFFER + ALIGNMENT);
    assert_int_equal(fake_cuda.pinnings, 1);
    assert_in_range(fake_cuda.most_queued, 1, 2 * THREADS);
    close_loader(loader);
}

static void many_files_need_few_descriptors(void **state)
{
    (void)state;
    struct ckptfs_gpu_range many[64];
    for (size_t i = 0; i < 64; i++)
        many[i] = (struct ckptfs_gpu_range){dup(files[0]), i, 1, &landed[0][i]};
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){many[63].fd + 2 * THREADS, before.rlim_max});
    struct ckptfs_gpu_loader *loader;
    assert_int_equal(open_loader(CKPTFS_GPU_HOST, CKPTFS_GPU_DIRECT, &loader), 0);
    assert_int_equal(ckptfs_gpu_read(loader, many, 64, NULL, NULL, &report, NULL), 0);
    setrlimit(RLIMIT_NOFILE, &before);
    assert_int_equal(report.direct_bytes, 64);
    assert_memory_equal(landed[0], contents[0], 64);
    for (size_t i = 0; i < 64; i++)
        close(many[i].fd);
    close_loader(loader);
}

static void what_is_missing_is_named(void **state)
{
    (void)state;
    assert_int_equal(load(2, CKPTFS_GPU_AUTO), -ENODEV);
    assert_says(&error, "there is no GPU 2");
    inject("cudaHostAlloc", 1, true);
    fake_cuda.error = cudaErrorMemoryAllocation;
    assert_int_equal(load(0, CKPTFS_GPU_DIRECT), -ENOMEM);
    assert_says(&error, "cannot pin host memory");
    inject("cudaGetDeviceCount", 1, true);
    fake_cuda.error = cudaErrorNoDevice;
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), -ENODEV);
    assert_says(&error, "no GPU is visible");
    fake_cuda.error = cudaErrorInsufficientDriver;
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), -ENODEV);
    assert_says(&error, "CUDA error 35");
    fake_cuda.driver_version = 0;
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), -ENODEV);
    assert_says(&error, "no NVIDIA driver");
    setenv("CKPTFS_GPU_CUDART", "libc.so.6", true);
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), -ENODEV);
    assert_says(&error, "cudaDriverGetVersion");
    setenv("CKPTFS_GPU_CUDART", "/nowhere/libcudart.so", true);
    assert_int_equal(load(0, CKPTFS_GPU_AUTO), -ENODEV);
    assert_says(&error, "no CUDA runtime");
    assert_int_equal(load(CKPTFS_GPU_HOST, CKPTFS_GPU_AUTO), 0);
}

static void faults_of_the_disk_and_cancelling(void **state)
{
    (void)state;
    for (int device = CKPTFS_GPU_HOST; device <= 0; device++) {
        disk = READS_STUTTER;
        assert_int_equal(load(device, CKPTFS_GPU_DIRECT), 0);
        disk = DIRECT_FAILS;
        assert_int_equal(load(device, CKPTFS_GPU_DIRECT), 0);
        assert_int_equal(report.buffered_bytes, total);
        assert_says(&details.why_not_direct, "O_DIRECT failed: Input/output error");
        disk = READS_FAIL;
        assert_int_equal(load(device, CKPTFS_GPU_DIRECT), -EIO);
        assert_says(&error, "cannot read at byte");
        disk = FILE_SHRINKS;
        assert_int_equal(load(device, CKPTFS_GPU_DIRECT), -ENODATA);
        disk = READS_CANCEL;
        assert_int_equal(load(device, CKPTFS_GPU_DIRECT), -ECANCELED);
        cancel = 0;
    }
}

static void bad_arguments_are_refused(void **state)
{
    (void)state;
    struct ckptfs_gpu_loader *loader;
    const struct ckptfs_gpu_options options[] = {{.device = -2},
                                                 {.method = CKPTFS_GPU_BUFFERED + 1},
                                                 {.threads = 257},
                                                 {.buffer_bytes = 1000},
                                                 {.buffer_bytes = (size_t)2 << 30}};
    for (size_t i = 0; i < sizeof options / sizeof *options; i++)
        assert_int_equal(ckptfs_gpu_open(&options[i], &loader, NULL), -EINVAL);

    int others[] = {reopen(files[0], O_WRONLY), reopen(files[0], O_PATH), open("/", O_RDONLY)};
    const struct {
        struct ckptfs_gpu_range range;
        int code;
    } cases[] = {
        {{files[0], FILE_BYTES, 1, landed}, -ENODATA},
        {{files[0], 2, UINT64_MAX, landed}, -ENODATA},
        {{files[0], UINT64_MAX, 2, landed}, -ENODATA},
        {{files[0], 0, 1, NULL}, -EINVAL},
        {{files[0], FILE_BYTES, 0, NULL}, 0},
        {{-1, 0, 1, landed}, -EBADF},
        {{others[0], 0, 1, landed}, -EBADF},
        {{others[1], 0, 1, landed}, -EBADF},
        {{others[2], 0, 1, landed}, -EINVAL},
    };
    assert_int_equal(open_loader(CKPTFS_GPU_HOST, CKPTFS_GPU_AUTO, &loader), 0);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_int_equal(ckptfs_gpu_read(loader, &cases[i].range, 1, NULL, NULL, NULL, &error),
                         cases[i].code);
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        close(others[i]);
    close_loader(loader);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(each_method_takes_its_path, reset),
        cmocka_unit_test_setup(auto_uses_the_page_cache_then_dma_then_direct_reads, reset),
        cmocka_unit_test_setup(compatibility_mode_is_not_reported_as_dma, reset),
        cmocka_unit_test_setup(dma_is_judged_for_the_files_own_storage, reset),
        cmocka_unit_test_setup(a_slow_start_holds_up_one_reader, reset),
        cmocka_unit_test_setup(rows_arrive_packed_and_their_gaps_are_not_read, reset),
        cmocka_unit_test_setup(any_failure_of_cufile_falls_back, reset),
        cmocka_unit_test_setup(no_failure_leaks_or_gives_wrong_bytes, reset),
        cmocka_unit_test_setup(the_ring_is_bounded, reset),
        cmocka_unit_test_setup(many_files_need_few_descriptors, reset),
        cmocka_unit_test_setup(what_is_missing_is_named, reset),
        cmocka_unit_test_setup(faults_of_the_disk_and_cancelling, reset),
        cmocka_unit_test_setup(bad_arguments_are_refused, reset),
    };
    return cmocka_run_group_tests(tests, make_files, NULL);
}
