#include "cache/disk/held.h"

#include <fcntl.h>
#include <stdio.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/ctime.h"
#include "cache/disk/tree.h"

struct held held_look(struct disk *disk, const struct token *content)
{
    g_autofree char *path = path_join(disk->held_path, content->text);
    struct mark mark;
    struct stat attributes;
    int rc = content->text[0] ? mark_read_path(path, &mark) : -ENOENT;
    if (rc == 0)
        rc = or_errno(lstat(path, &attributes));
    if (rc == -ENOENT)
        return (struct held){0};
    if (rc != 0)
        return (struct held){.exists = true, .stub = true, .names = 1, .failure = rc};
    return (struct held){true,
                         mark.stub,
                         attributes.st_ino,
                         (unsigned)attributes.st_nlink - 1,
                         tree_local_bytes(&mark, &attributes),
                         (uint64_t)attributes.st_blocks * 512,
                         0};
}

int held_open(struct disk *disk, const struct token *content)
{
    auto_close int fd = open_as_owner(disk->held_fd, content->text, O_RDONLY);
    struct mark mark;
    int rc = fd < 0 ? fd : mark_read(fd, &mark);
    if (rc < 0)
        return rc;
    if (mark.lost)
        return mark.lost;
    return mark.stub ? HELD_IS_STUB : steal_fd(&fd);
}

int held_link(struct disk *disk, int fd, const struct token *content)
{
    int rc = file_link(fd, disk->held_fd, content->text);
    if (rc != -EEXIST)
        return rc;
    struct token name = token_new();
    if ((rc = file_link(fd, disk->work_fd, name.text)) < 0)
        return rc;
    rc = or_errno(renameat(disk->work_fd, name.text, disk->held_fd, content->text));
    /* rename() does nothing if both names are links to one file, so ours may still be there. */
    tree_delete_one(disk, name.text);
    return rc;
}

int held_unshare(struct disk *disk, int fd, const struct token *content)
{
    struct stat original;
    auto_close int copy =
        or_errno(openat(disk->work_fd, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
    int rc = copy < 0 ? copy : or_errno(fstat(fd, &original));
    if (rc == 0)
        rc = file_copy(fd, copy);
    if (rc == 0)
        rc = mark_write(copy, &(struct mark){.content = *content});
    if (rc == 0)
        rc = or_errno(fsync(copy));
    if (rc < 0)
        return rc;
    {
        /* If held/ no longer has the original, a writer may have changed it during the copy. */
        LOCK_SCOPE(&disk->mark_lock);
        if (held_look(disk, content).inode == original.st_ino)
            rc = held_link(disk, copy, content);
    }
    return rc < 0 ? rc : or_errno(fsync(disk->held_fd));
}

void held_apply(struct disk *disk, const struct mark *mark, struct stat *attributes)
{
    mark_apply(mark, attributes);
    ctime_apply(disk, mark, attributes);
    struct stat held;
    if (mark_exists(mark) && fstatat(disk->held_fd, mark->content.text, &held, 0) == 0 &&
        held.st_ino == attributes->st_ino && attributes->st_nlink > 0)
        attributes->st_nlink--;
}

void held_note_candidate(struct disk *disk, const struct token *content)
{
    LOCK_SCOPE(&disk->sweep_lock);
    g_hash_table_add(disk->sweep_candidates, g_strdup(content->text));
}

void held_forget_candidate(struct disk *disk, const struct token *content)
{
    LOCK_SCOPE(&disk->sweep_lock);
    g_hash_table_remove(disk->sweep_candidates, content->text);
}

GPtrArray *held_candidates(struct disk *disk)
{
    GPtrArray *contents = g_ptr_array_new_with_free_func(g_free);
    LOCK_SCOPE(&disk->sweep_lock);
    FOR_EACH_VALUE (char, name, disk->sweep_candidates) {
        struct token content;
        token_parse(name, &content);
        g_ptr_array_add(contents, g_memdup2(&content, sizeof content));
    }
    return contents;
}
