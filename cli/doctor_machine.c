/* Checks that this machine supports a mount, mainly by making a trial mount. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/file.h"
#include "base/scope.h"
#include "base/text.h"
#include "cli/doctor.h"
#include "cli/output.h"
#include "cli/self.h"
#include "gpu/lib/storage.h"

/* Three checkpoints of a 7B model, and the reserve for the next. */
#define AMPLE_SPACE (UINT64_C(357) << 30)

#define MOVE_CACHE "give --cache a directory on a local NVMe disk with ext4 or XFS"

static void check_passthrough(json_t *findings, const char *mountpoint)
{
    g_autofree char *output = NULL;
    struct error error;
    int rc = self_run((const char *[]){"status", mountpoint, "--json", NULL}, &output, &error);
    json_auto_t *status = rc == 0 ? json_loads(output, 0, NULL) : NULL;
    bool in_use = g_str_equal(field_text(status, "data_path"), "passthrough");
    doctor_find(findings, "passthrough", in_use ? FINDING_OK : FINDING_WARNING,
                in_use ? NULL
                       : "for disk speed, start trainers with `ckptfs run`, or mount as root on "
                         "Linux 6.9 or later",
                "%s", status ? field_text(status, "data_path_reason") : error.message);
}

/* `place` is an empty directory on the cache's disk. Returns whether it may be deleted. */
static bool try_mount(json_t *findings, const char *place)
{
    g_autofree char *archive = g_build_filename(place, "archive", NULL);
    g_autofree char *cache = g_build_filename(place, "cache", NULL);
    g_autofree char *mountpoint = g_build_filename(place, "mount", NULL);
    struct error error;
    (void)mkdir(mountpoint, 0700);
    if (self_run((const char *[]){"mount", archive, mountpoint, "--cache", cache, NULL}, NULL,
                 &error) < 0) {
        doctor_find(findings, "fuse", FINDING_FAILED,
                    "install fuse3 and load the fuse module; a container needs --device /dev/fuse "
                    "--cap-add SYS_ADMIN",
                    "a trial mount failed: %s", error.message);
        doctor_find(findings, "passthrough", FINDING_SKIPPED, NULL, "it needs a mount");
        return true;
    }
    doctor_find(findings, "fuse", FINDING_OK, NULL, "a trial mount works");
    check_passthrough(findings, mountpoint);
    if (self_run((const char *[]){"unmount", mountpoint, NULL}, NULL, &error) == 0)
        return true;
    doctor_find(findings, "unmount", FINDING_FAILED,
                "unmount it with fusermount3 -u, and delete its parent",
                "the trial mount stays at %s: %s", mountpoint, error.message);
    return false;
}

static void check_disk(json_t *findings, const char *cache, const struct statfs *disk)
{
    const char *name = disk->f_type == EXT4_SUPER_MAGIC  ? "ext4"
                       : disk->f_type == XFS_SUPER_MAGIC ? "XFS"
                                                         : NULL;
    if (name)
        doctor_find(findings, "cache filesystem", FINDING_OK, NULL, "%s is on %s", cache, name);
    else
        doctor_find(findings, "cache filesystem", FINDING_WARNING, MOVE_CACHE, "%s is on %s", cache,
                    disk->f_type == TMPFS_MAGIC ? "tmpfs, which a reboot empties"
                    : disk->f_type == OVERLAYFS_SUPER_MAGIC
                        ? "overlayfs, which goes with its container"
                        : "neither ext4 nor XFS, and so untested");
    uint64_t available = disk->f_bavail * (uint64_t)disk->f_frsize;
    g_autofree char *size = text_size(available);
    bool ample = available >= AMPLE_SPACE;
    doctor_find(findings, "cache space",
                ample           ? FINDING_OK
                : available > 0 ? FINDING_WARNING
                                : FINDING_FAILED,
                ample ? NULL
                      : "allow for --keep plus 1.25 checkpoints, which for a 7B model is 357 GiB",
                "%s free", size);
}

static char *nearest_existing(const char *path)
{
    char *existing = g_strdup(path);
    while (access(existing, F_OK) < 0 && errno == ENOENT) {
        g_autofree char *missing = existing;
        existing = g_path_get_dirname(missing);
    }
    return existing;
}

static void check_cache(json_t *findings, const char *cache)
{
    g_autofree char *existing = nearest_existing(cache);
    /* This prefix does not stop the directory from being used as a new cache. */
    g_autofree char *place = g_build_filename(existing, "ckptfs.doctor-XXXXXX", NULL);
    struct statfs disk;
    auto_close int fd = open(existing, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 || fstatfs(fd, &disk) < 0 || !g_mkdtemp(place)) {
        doctor_find(findings, "cache filesystem", FINDING_FAILED,
                    "run this as the user who mounts, and " MOVE_CACHE, "cannot write to %s: %s",
                    existing, g_strerror(errno));
        doctor_find(findings, "fuse", FINDING_SKIPPED, NULL, "it needs a cache");
        return;
    }
    if (try_mount(findings, place))
        (void)file_remove_tree(fd, strrchr(place, '/') + 1);
    check_disk(findings, cache, &disk);
}

/* cufile.json has comments, so it is not JSON. */
static bool cufile_uses_p2pdma(void)
{
    const char *setting = g_getenv("CUFILE_USE_PCIP2PDMA");
    g_autofree char *text = NULL;
    if (setting)
        return g_ascii_strcasecmp(setting, "true") == 0;
    return g_file_get_contents(g_getenv("CUFILE_ENV_PATH_JSON") ?: "/etc/cufile.json", &text, NULL,
                               NULL) &&
           g_regex_match_simple("^[^/\\n]*\"use_pci_p2pdma\"\\s*:\\s*true", text,
                                G_REGEX_MULTILINE | G_REGEX_RAW, 0);
}

static void lack_gpudirect(json_t *findings, const char *why, const char *remedy)
{
    g_autofree char *advice =
        g_strconcat("loads go through pinned memory; for GPUDirect Storage, ", remedy, NULL);
    doctor_find(findings, "gpudirect", FINDING_WARNING, advice, "%s", why);
}

static void check_gpudirect(json_t *findings, const char *cache)
{
    if (access("/dev/nvidiactl", F_OK) < 0) {
        doctor_find(findings, "gpudirect", FINDING_SKIPPED, NULL, "there is no NVIDIA GPU");
        return;
    }
    void *library = dlopen("libcufile.so.0", RTLD_LAZY | RTLD_LOCAL);
    bool has_device = access("/dev/nvidia-fs0", F_OK) == 0;
    g_autofree char *existing = nearest_existing(cache);
    auto_close int fd = open(existing, O_PATH | O_CLOEXEC);
    const char *obstacle = storage_of(fd).obstacle;
    g_autofree char *unreachable = g_strconcat("DMA cannot reach the cache: ", obstacle, NULL);
    if (!library)
        lack_gpudirect(findings, "libcufile is missing", "install nvidia-gds");
    else if (!has_device && access("/proc/driver/nvidia-fs", F_OK) == 0)
        lack_gpudirect(findings, "nvidia-fs is loaded, but /dev/nvidia-fs0 is missing",
                       "give the container /dev/nvidia-fs* and /run/udev");
    else if (!has_device && !cufile_uses_p2pdma())
        lack_gpudirect(findings, "nvidia-fs is not loaded, and cuFile's P2PDMA is off",
                       "load the nvidia-fs module, or set use_pci_p2pdma in /etc/cufile.json");
    else if (obstacle)
        lack_gpudirect(findings, unreachable,
                       "put the cache on NVMe, with XFS or with ext4 mounted -o data=ordered");
    else
        doctor_find(findings, "gpudirect", FINDING_OK, NULL, "%s; `gpu/check` tries it",
                    has_device
                        ? "libcufile and nvidia-fs are there, and the cache's disk suits them"
                        : "cuFile's P2PDMA is on, and loads must ask for the method cufile");
    if (library)
        dlclose(library);
}

void doctor_check_machine(json_t *findings, const char *cache)
{
    check_cache(findings, cache);
    check_gpudirect(findings, cache);
}
