#include "fake_cuda.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "nvidia_calls.h"

#define DECLARE(result, name, ...) result name(__VA_ARGS__);
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
CUDART_CALLS(DECLARE)
CUFILE_CALLS(DECLARE)
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

#define DEVICE_BIT ((uintptr_t)1 << 54)
#define FUSE_MAGIC 0x65735546
#define UNKNOWN_ERROR ((cudaError_t)999)
#define CUFILE_INTERNAL_ERROR 5030
#define MAX_REGIONS 2048

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s needs %s\n", __func__, #condition), abort()))

/* A copy, or the mark of an event. */
struct work {
    void *to;
    const void *from;
    size_t length;
    cudaEvent_t event;
    struct work *next;
};

struct CUevent_st {
    bool queued;
};

enum kind {
    UNUSED,
    PINNED,
    ON_DEVICE,
    REGISTERED,
};

struct region {
    enum kind kind;
    const char *start;
    size_t size;
};

struct fake_cuda fake_cuda = {.driver_version = 13000};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct work *first, **last = &first;
static int queued_events;
static struct region regions[MAX_REGIONS];
static bool driver_is_open;
static _Thread_local int current_device = -1;
static _Thread_local cudaError_t last_error;
static _Thread_local enum cudaStreamCaptureMode capture_mode;

static void unlock(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define LOCKED __attribute__((cleanup(unlock), unused)) int locked = pthread_mutex_lock(&lock)

static bool fails(const char *function)
{
    if (fake_cuda.countdown == 0 || (fake_cuda.failing && strcmp(fake_cuda.failing, function) != 0))
        return false;
    bool due = fake_cuda.countdown == 1;
    if (!due || !fake_cuda.keeps_failing)
        fake_cuda.countdown--;
    fake_cuda.faults += due;
    return due;
}

static cudaError_t raise_error(void)
{
    fake_cuda.unread_errors += !last_error;
    return last_error = fake_cuda.error ? fake_cuda.error : UNKNOWN_ERROR;
}

/* These begin a function that can be made to fail. */
#define CUDART_CALL      \
    LOCKED;              \
    if (fails(__func__)) \
    return raise_error()
#define CUFILE_CALL               \
    LOCKED;                       \
    REQUIRE(current_device >= 0); \
    if (fails(__func__))          \
        return (CUfileError_t){.err = CUFILE_INTERNAL_ERROR};

void *fake_cuda_device_address(void *memory)
{
    return (void *)((uintptr_t)memory | DEVICE_BIT);
}

static char *host_address(const void *on_device)
{
    REQUIRE((uintptr_t)on_device & DEVICE_BIT);
    return (char *)((uintptr_t)on_device & ~DEVICE_BIT);
}

/* The region of that kind that holds the bytes, or NULL. */
static struct region *find_region(enum kind kind, const char *start, size_t size)
{
    for (struct region *at = regions; at < regions + MAX_REGIONS; at++)
        if (at->kind == kind &&
            (kind == UNUSED || (start >= at->start && start + size <= at->start + at->size)))
            return at;
    return NULL;
}

static void add_region(enum kind kind, const void *start, size_t size)
{
    struct region *region = find_region(UNUSED, NULL, 0);
    REQUIRE(region && current_device >= 0 && capture_mode == cudaStreamCaptureModeRelaxed);
    *region = (struct region){kind, start, size};
    fake_cuda.live++;
}

static size_t remove_region(enum kind kind, const void *start)
{
    struct region *region = find_region(kind, start, 1);
    REQUIRE(region && region->start == start && capture_mode == cudaStreamCaptureModeRelaxed);
    region->kind = UNUSED;
    fake_cuda.live--;
    return region->size;
}

static void enqueue(struct work work)
{
    *last = malloc(sizeof work);
    REQUIRE(*last);
    **last = work;
    last = &(*last)->next;
    fake_cuda.live++;
}

static void run_first(void)
{
    struct work *work = first;
    if (work->event) {
        work->event->queued = false;
        queued_events--;
    } else {
        memcpy(work->to, work->from, work->length);
    }
    if (!(first = work->next))
        last = &first;
    free(work);
    fake_cuda.live--;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = fake_cuda.driver_version;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    CUDART_CALL;
    /* So that copies of this library under other names can stand for other versions. */
    Dl_info own;
    const char *too_new = getenv("FAKE_CUDA_TOO_NEW");
    if (too_new && dladdr(&lock, &own) && strstr(own.dli_fname, too_new))
        return cudaErrorInsufficientDriver;
    *count = 2;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    CUDART_CALL;
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    enum cudaStreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void)
{
    LOCKED;
    cudaError_t error = last_error;
    fake_cuda.unread_errors -= error != cudaSuccess;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorMemoryAllocation ? "out of memory" : "injected";
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags)
{
    CUDART_CALL;
    REQUIRE(flags == cudaHostAllocDefault);
    add_region(PINNED, *memory = malloc(size), size);
    fake_cuda.pinned_bytes += size;
    fake_cuda.pinnings++;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory)
{
    LOCKED;
    REQUIRE(!first);
    fake_cuda.pinned_bytes -= remove_region(PINNED, memory);
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t size)
{
    CUDART_CALL;
    add_region(ON_DEVICE, *memory = fake_cuda_device_address(malloc(size)), size);
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory)
{
    LOCKED;
    size_t size = remove_region(ON_DEVICE, memory);
    REQUIRE(!find_region(REGISTERED, (char *)memory + size / 2, 1));
    free(host_address(memory));
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t length, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    CUDART_CALL;
    bool from_host = kind == cudaMemcpyHostToDevice;
    REQUIRE(find_region(from_host ? PINNED : ON_DEVICE, from, length));
    enqueue((struct work){
        .to = host_address(to), .from = from_host ? from : host_address(from), .length = length});
    fake_cuda.stream = stream;
    fake_cuda.device = current_device;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    LOCKED;
    REQUIRE(!first || stream == fake_cuda.stream);
    while (first)
        run_first();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    CUDART_CALL;
    REQUIRE(flags == cudaEventDisableTiming && current_device >= 0);
    *event = calloc(1, sizeof **event);
    fake_cuda.live++;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    CUDART_CALL;
    REQUIRE(!event->queued && stream == fake_cuda.stream);
    event->queued = true;
    enqueue((struct work){.event = event});
    if (++queued_events > fake_cuda.most_queued)
        fake_cuda.most_queued = queued_events;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    CUDART_CALL;
    while (event->queued)
        run_first();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    LOCKED;
    REQUIRE(!event->queued);
    free(event);
    fake_cuda.live--;
    return cudaSuccess;
}

CUfileError_t cuFileDriverOpen(void)
{
    if (fake_cuda.while_starting)
        fake_cuda.while_starting();
    CUFILE_CALL;
    bool again = driver_is_open;
    driver_is_open = true;
    return (CUfileError_t){.err = again ? CU_FILE_DRIVER_ALREADY_OPEN : CU_FILE_SUCCESS};
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *properties)
{
    CUFILE_CALL;
    *properties = (CUfileDrvProps_t){.nvfs.dstatusflags = fake_cuda.compatibility_mode
                                                              ? 1 << CU_FILE_LUSTRE_SUPPORTED
                                                              : 1 << CU_FILE_NVME_SUPPORTED};
    return (CUfileError_t){0};
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t *handle, CUfileDescr_t *description)
{
    CUFILE_CALL;
    int fd = description->handle.fd;
    struct statfs filesystem;
    REQUIRE(driver_is_open && description->type == CU_FILE_HANDLE_TYPE_OPAQUE_FD);
    REQUIRE(!description->fs_ops && (fcntl(fd, F_GETFL) & (O_DIRECT | O_NONBLOCK)) == O_DIRECT);
    REQUIRE(fstatfs(fd, &filesystem) == 0 && filesystem.f_type != FUSE_MAGIC);
    *handle = (void *)(intptr_t)fd;
    fake_cuda.live++;
    return (CUfileError_t){0};
}

void cuFileHandleDeregister(CUfileHandle_t handle)
{
    LOCKED;
    REQUIRE(fcntl((int)(intptr_t)handle, F_GETFL) >= 0);
    fake_cuda.live--;
}

CUfileError_t cuFileBufRegister(const void *buffer, size_t size, int flags)
{
    CUFILE_CALL;
    REQUIRE(flags == 0 && find_region(ON_DEVICE, buffer, size));
    add_region(REGISTERED, buffer, size);
    return (CUfileError_t){0};
}

CUfileError_t cuFileBufDeregister(const void *buffer)
{
    LOCKED;
    REQUIRE(!first);
    remove_region(REGISTERED, buffer);
    return (CUfileError_t){0};
}

ssize_t cuFileRead(CUfileHandle_t handle, void *buffer, size_t size, off_t offset, off_t at)
{
    LOCKED;
    const struct region *region = find_region(REGISTERED, (char *)buffer + at, size);
    REQUIRE(current_device >= 0 && region && region->start == buffer);
    REQUIRE(((uintptr_t)buffer | size | (size_t)offset | (size_t)at) % 4096 == 0);
    if (!fails(__func__))
        return pread((int)(intptr_t)handle, host_address(buffer) + at, size, offset);
    memset(host_address(buffer) + at, '!', size);
    errno = EIO;
    return fake_cuda.read_result ? fake_cuda.read_result : -1;
}
