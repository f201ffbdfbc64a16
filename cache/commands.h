/* The calls behind the command line. Any thread may make them, holding no lock. They block, and
 * JSON that they return is the caller's. docs/commands.md describes the JSON.
 *
 * `path` names a checkpoint, something inside one, a loose file, or a directory, which stands for
 * all that is below it. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "cache/cache.h"

struct cache_progress {
    const char *activity; /* "settling", "uploading", "fetching", "verifying", ... */
    uint64_t done;        /* bytes */
    uint64_t total;
};

/* Added to W_OK: being the owner will do. */
#define OR_OWNER 0x100

/* A caller who is bound by file modes. These get the watch's context, and no lock is held. */
struct cache_guest {
    bool (*may_use)(void *context, const struct stat *attributes, int wanted);
    bool (*may_remove)(void *context, const char *path);
    /* The command leaves that many items alone, and goes on with the rest. */
    void (*passed_over)(void *context, size_t count);
};

/* Called several times a second during long work, with no lock held. A negative errno, such as
 * -ETIMEDOUT, ends the command with that code and a message that says what is left and why. */
struct cache_watch {
    int (*report)(void *context, const struct cache_progress *progress);
    /* Tells the user something about `path` that is no failure, with no lock held. May be NULL. */
    void (*warn)(void *context, const char *path, const char *text);
    void *context;
    /* The user gave a time limit, so retry a failing archive until `report` ends the command. */
    bool patient;
    const struct cache_guest *guest; /* NULL if the caller may do anything */
    /* The options that the client sent besides the path. Untrusted, and may be NULL. */
    json_t *options;
};

/* Whether the watch's guest may read everything at and below `path`. */
bool cache_guest_reads_all(struct cache *cache, const char *path, const struct cache_watch *watch);

/* A command. One that has no result leaves `*result` alone. Others may set it even on failure. */
typedef int cache_command(struct cache *cache, const char *path, const struct cache_watch *watch,
                          json_t **result, struct error *error);

/* An array, oldest first, of {path, step (or null), state, tier, safety, bytes, local_bytes, files,
 * layout, saved_at (seconds since the epoch), pinned, due, part, why, next}. `why` and `next` are
 * for people. */
cache_command cache_list;
/* The same, but first asks the archive which objects are cold, unless that was done recently. */
cache_command cache_list_with_cold;

/* An object with the fields that docs/commands.md lists, except those that describe the daemon's
 * process. control_status() adds those. */
cache_command cache_status;

/* These return when nothing under `path` is settling, due or to be evicted. On failure the result
 * is an array of {path, why}: what is not archived yet. */
cache_command cache_wait;
/* First makes the newest checkpoint of each series due. With the option `urgent` it does that at
 * once, and again when later saves have settled. `ended` says that the trainer has gone, so a save
 * is judged after two quiet seconds at most, and one that stays open is given up on. `closing`
 * says so of all nodes, so a save that lacks a part is torn. */
cache_command cache_wait_archived;
/* Returns once that checkpoint would survive the loss of any one node. */
cache_command cache_wait_replicated;
/* As cache_wait_archived(), for a mount that is stopping. A save with no writer is sealed or
 * declared torn after two quiet seconds at most. */
cache_command cache_drain;
/* First makes everything due. */
cache_command cache_mirror;

/* Sets torn saves aside. The result is a string, the path; -ENOENT if the run has no checkpoint. */
cache_command cache_latest;

/* The saves of a run that can be read, oldest first, as an array of {path, saved}. It changes
 * nothing, and the run need not exist yet. */
cache_command cache_readable;

/* Makes this node one of a job's, given the options {job, nodes, rank} and perhaps {peers,
 * peer_address, interfaces, replicas, peer_bandwidth}. The result is {resume (a path, or null),
 * peers, lost}. `lost` says that there is nothing to resume from, although the run was saved to. */
cache_command cache_join;
/* Adds 1 or -1 to the number of `ckptfs run`'s commands in `run`. Peers are told whether there is
 * any. */
void cache_count_commands(struct cache *cache, const char *run, int change);
/* Returns once no peer that is in touch has one. */
cache_command cache_await_commands;
/* Tries to reach this node's peers. The result is an array of {run, rank, node, address, why},
 * where `why` is null for one that answered. */
cache_command cache_probe_peers;

/* The result of each is {items, bytes}: what it acted on. */
cache_command cache_fetch;
/* First archives whatever is not archived yet. */
cache_command cache_evict;
cache_command cache_pin;
cache_command cache_unpin;
/* Removes checkpoints and moves their archived copies to the trash at once, even the newest of a
 * series. */
cache_command cache_remove;
/* Brings back from the trash, or from where a torn save was set aside. */
cache_command cache_undelete;

/* Makes other tools' saves ckptfs's own, or with `dry_run` only checks them. The result is {items,
 * bytes, dry_run, saves: [{path, step, bytes, outcome, why}]}, also after a failure. */
cache_command cache_adopt;

/* The two steps of finishing a run. Both fail if the run is being written. The loose files named in
 * the option `own_output` may be open. With `force` any loose file may be open, and other nodes'
 * uploads are ignored.
 *
 * The first step sets torn saves aside, unless given `dry_run`, and describes the run:
 * {fingerprint, trash_seconds, loose_bytes, links: {name: target}, saves: [{path, id, checkpoint
 * (of this run), removed, pinned, archived, cold, members, series, step, saved (nanoseconds), uid,
 * node, best: [name], storage: {class: bytes}}]}. */
cache_command cache_finish_survey;
/* Options: {fingerprint, verify: [path], keep: [path]}. Archives the run and verifies the paths in
 * `verify`. Then trashes its checkpoints, except pinned ones and those in `keep`. */
cache_command cache_finish;

/* Asks the archive to restore the cold objects behind stubs. Options: {days, tier (as S3 names it),
 * request}. Without `request` it only reports. The result is {classes: [{class, state, objects,
 * bytes}]}, where `state` is what was found: cold, restoring, restored or missing. */
cache_command cache_restore;

/* Reads the archived and the local bytes and compares both with the recorded checksums. The result
 * is {items, bytes, problems: [{path, why}]}, and any problem makes it -EBADMSG. */
cache_command cache_verify;
