#include "job/replica_set.h"

#include "backends/archive/blocks.h"
#include "base/path.h"
#include "base/scope.h"

struct replica_set *replica_set_new(const struct replica_set *model)
{
    struct replica_set *set = g_atomic_rc_box_dup(sizeof *model, (struct replica_set *)model);
    set->save = notice_copy(model->save);
    return set;
}

struct replica_set *replica_set_ref(struct replica_set *set)
{
    return g_atomic_rc_box_acquire(set);
}

static void clear_set(void *box)
{
    notice_free(((struct replica_set *)box)->save);
}

void replica_set_unref(struct replica_set *set)
{
    if (set)
        box_release(set, clear_set);
}

json_t *replica_set_to_json(const struct replica_set *set)
{
    return json_pack("{ss ss so si sI sI}", "id", set->id.text, "job", set->job.text, "save",
                     notice_to_json(set->save), "parts", (int)set->parts, "saved_at",
                     (json_int_t)set->saved_at, "made_at", (json_int_t)set->made_at);
}

struct replica_set *replica_set_from_json(json_t *json, const char *run)
{
    const char *id, *job;
    json_t *save;
    int parts;
    json_int_t saved_at, made_at;
    struct replica_set model;
    if (json_unpack(json, "{ss ss so si sI sI}", "id", &id, "job", &job, "save", &save, "parts",
                    &parts, "saved_at", &saved_at, "made_at", &made_at) < 0 ||
        !token_parse(id, &model.id) || !token_parse(job, &model.job) || parts < 1 ||
        parts > JOB_MAX_NODES || made_at > INT64_MAX / 2 ||
        !(model.save = notice_from_json(save, run)))
        return NULL;
    model.parts = (unsigned)parts;
    model.saved_at = saved_at;
    model.made_at = made_at;
    return g_atomic_rc_box_dup(sizeof model, &model);
}

bool replica_sets_are_related(const struct replica_set *left, const struct replica_set *right)
{
    const struct notice *first = left->save;
    const struct notice *second = right->save;
    return g_str_equal(first->directory, second->directory) &&
           g_strcmp0(first->series, second->series) == 0 &&
           (first->series || g_str_equal(first->name, second->name));
}

bool replica_set_is_newer(const struct replica_set *set, const struct replica_set *than)
{
    if (set->save->series && set->save->order != than->save->order)
        return set->save->order > than->save->order;
    return set->made_at > than->made_at;
}

char *replica_set_path(const struct replica_set *set)
{
    return notice_path(set->save);
}

/* The node that is `steps` further round the rank's ring. */
static unsigned walk(struct placement placement, unsigned rank, int steps)
{
    unsigned width = placement.replicas + 1;
    unsigned last = (placement.nodes / width - 1) * width;
    unsigned first = MIN(rank / width * width, last);
    int size = (int)(first == last ? placement.nodes - last : width);
    return first + (unsigned)(((int)(rank - first) + steps + size) % size);
}

unsigned placement_partner(struct placement placement, unsigned rank, unsigned nth)
{
    return walk(placement, rank, (int)nth);
}

unsigned placement_owner(struct placement placement, unsigned rank, unsigned nth)
{
    return walk(placement, rank, -(int)nth);
}

int64_t part_written_at(const struct manifest *part)
{
    int64_t last = 0;
    FOR_EACH (struct entry, entry, part->entries)
        if (entry->type == ENTRY_FILE)
            last = MAX(last, entry->mtime);
    return last;
}

static void digest_entries(GChecksum *checksum, const GPtrArray *entries)
{
    FOR_EACH (struct entry, entry, entries) {
        g_autofree char *xattrs = json_dumps(entry->xattrs, JSON_SORT_KEYS);
        g_autofree char *line =
            g_strdup_printf("%s//%s %o %u %u %" G_GINT64_FORMAT " %s %s", entry->path,
                            entry->content.text, entry->mode, entry->uid, entry->gid, entry->mtime,
                            xattrs ? xattrs : "", entry->target ? entry->target : "");
        g_checksum_update(checksum, (const guchar *)line, (gssize)strlen(line) + 1);
    }
}

struct token part_fingerprint(const struct manifest *part)
{
    g_autoptr(GChecksum) checksum = g_checksum_new(G_CHECKSUM_SHA256);
    digest_entries(checksum, part->entries);
    g_checksum_update(checksum, (const guchar *)&part->pinned, sizeof part->pinned);
    digest_entries(checksum, part->pointers);
    struct token fingerprint;
    g_strlcpy(fingerprint.text, g_checksum_get_string(checksum), sizeof fingerprint.text);
    return fingerprint;
}

struct manifest *part_from_json(json_t *json)
{
    auto_manifest struct manifest *part = NULL;
    if (manifest_from_json(json, FORM_LOCAL, &part, &(struct error){""}) < 0 ||
        (part->kind != KIND_CHECKPOINT && part->kind != KIND_UNNUMBERED))
        return NULL;
    FOR_EACH (struct entry, pointer, part->pointers)
        pointer->mode &= ~(mode_t)(S_ISUID | S_ISGID);
    FOR_EACH (struct entry, entry, part->entries) {
        if (entry->type != ENTRY_FILE)
            continue;
        if (!entry->content.text[0])
            return NULL;
        entry->mode &= ~(mode_t)(S_ISUID | S_ISGID);
        entry_set_object(entry, &(struct entry){.block_size = BLOCK_BYTES});
    }
    return g_steal_pointer(&part);
}

struct manifest *outline_of(const struct manifest *merged)
{
    struct manifest *outline = manifest_copy(merged);
    g_ptr_array_set_size(outline->entries, 0);
    g_ptr_array_set_size(outline->peers, 0);
    unsigned files = 0;
    FOR_EACH (struct entry, entry, merged->entries)
        files += entry->type == ENTRY_FILE;
    FOR_EACH (struct entry, entry, merged->entries)
        if (entry->type != ENTRY_FILE || files == 1 || entry == manifest_first(merged))
            g_ptr_array_add(outline->entries, entry_copy(entry));
    return outline;
}
