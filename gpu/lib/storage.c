#include "storage.h"

#include <glob.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "nvidia_types.h"

#define ANY_NVME                                                     \
    (1U << CU_FILE_NVME_SUPPORTED | 1U << CU_FILE_NVMEOF_SUPPORTED | \
     1U << CU_FILE_NVME_P2P_SUPPORTED)

static const struct {
    unsigned magic, bit;
} network_filesystems[] = {
    {0x0BD00BD0, CU_FILE_LUSTRE_SUPPORTED},   {0x18031977, CU_FILE_WEKAFS_SUPPORTED},
    {NFS_SUPER_MAGIC, CU_FILE_NFS_SUPPORTED}, {0x47504653, CU_FILE_GPFS_SUPPORTED},
    {0x19830326, CU_FILE_BEEGFS_SUPPORTED},
};

/* cuFile looks for these words, and the kernel prints them only if the mount asked for them. */
static bool shows_ordered_mode(const char *device)
{
    FILE *table = fopen("/proc/self/mountinfo", "re");
    char *line = NULL, other[32];
    size_t room = 0;
    bool found = false;
    while (table && !found && getline(&line, &room, table) > 0)
        found = sscanf(line, "%*s %*s %31s", other) == 1 && strcmp(other, device) == 0 &&
                strstr(line, ",data=ordered");
    free(line);
    if (table)
        (void)fclose(table);
    return found;
}

static unsigned kinds_of_disk(const char *device)
{
    char link[64], members[96], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/sys/dev/block/%s", device);
    snprintf(members, sizeof members, "%s/slaves/nvme*", link);
    if (readlink(link, path, sizeof path - 1) < 0)
        return 0;
    glob_t found = {0};
    bool is_array_of_nvme = glob(members, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    if (is_array_of_nvme || strstr(path, "/nvme"))
        return ANY_NVME;
    return strstr(path, "/block/sd") ? 1U << CU_FILE_SCSI_SUPPORTED : 0;
}

struct storage storage_of(int fd)
{
    struct statfs filesystem;
    struct stat attributes;
    if (fstatfs(fd, &filesystem) < 0 || fstat(fd, &attributes) < 0)
        return (struct storage){0, "its filesystem cannot be examined"};
    for (size_t i = 0; i < sizeof network_filesystems / sizeof *network_filesystems; i++)
        if (filesystem.f_type == network_filesystems[i].magic)
            return (struct storage){1U << network_filesystems[i].bit, NULL};

    char device[32];
    snprintf(device, sizeof device, "%u:%u", major(attributes.st_dev), minor(attributes.st_dev));
    if (filesystem.f_type != EXT4_SUPER_MAGIC && filesystem.f_type != XFS_SUPER_MAGIC)
        return (struct storage){0, "its filesystem is neither ext4 nor XFS"};
    if (filesystem.f_type == EXT4_SUPER_MAGIC && !shows_ordered_mode(device))
        return (struct storage){0, "its ext4 filesystem is not mounted with -o data=ordered"};
    unsigned kinds = kinds_of_disk(device);
    return (struct storage){kinds, kinds ? NULL : "its disk is neither NVMe nor SCSI"};
}
