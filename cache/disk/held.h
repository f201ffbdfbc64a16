/* held/ has one hard link to every marked file, named after the file's content id. The link keeps a
 * sealed generation whole while the tree is rewritten or emptied. Its link count tells whether the
 * tree still has the file under any name. */
#pragma once

#include "cache/disk/disk.h"
#include "cache/disk/mark.h"

#define HELD_IS_STUB (-ENODATA)

struct held {
    bool exists;
    bool stub;
    ino_t inode;
    unsigned names; /* how many links to it the tree has */
    uint64_t local_bytes;
    uint64_t allocated_bytes; /* less than local_bytes in a sparse file */
    int failure;              /* why it could not be examined, or 0 */
};

/* Needs no lock. If the link cannot be examined, it is reported as a stub that is in use, so that
 * nobody deletes it. */
struct held held_look(struct disk *disk, const struct token *content);
/* Needs no lock. Returns a read-only descriptor, which the caller closes, or HELD_IS_STUB for a
 * stub. */
int held_open(struct disk *disk, const struct token *content);
/* Links the file behind `fd` into held/ as `content`, replacing any link of that name. */
int held_link(struct disk *disk, int fd, const struct token *content);
/* If held/ links to the file behind `fd`, replaces that link with a copy, so that the file in the
 * tree can be written. Holds no lock while it copies. The copy is durable on return. */
int held_unshare(struct disk *disk, int fd, const struct token *content);

/* Corrects the attributes of a file with this mark to what the user should see. */
void held_apply(struct disk *disk, const struct mark *mark, struct stat *attributes);

/* A *candidate* is a content that may no longer be needed. mirror/sweep.c checks each one, and
 * deletes the links of those that are unused. Any lock may be held. */
void held_note_candidate(struct disk *disk, const struct token *content);
void held_forget_candidate(struct disk *disk, const struct token *content);
/* An array of struct token, which the caller unrefs. */
GPtrArray *held_candidates(struct disk *disk);
