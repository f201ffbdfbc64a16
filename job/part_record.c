#include "job/part_record.h"

#include "base/path.h"
#include "base/scope.h"

char *part_folder(const struct token *round)
{
    return path_join(JOB_ROUNDS, round->text);
}

bool part_round_is_open(const struct record *record, const struct token *round)
{
    const struct manifest *intent = record_find_id(record, round);
    return intent && intent->state == MANIFEST_INTENT;
}

/* The part's own files. Files that were written before the job count as rank 0's. */
static struct manifest *own_files(const struct manifest *sealed)
{
    struct manifest *part = manifest_copy(sealed);
    for (guint i = part->entries->len; i-- > 0;) {
        const struct entry *entry = part->entries->pdata[i];
        unsigned owner = entry->part == PART_INHERITED ? 0 : entry->part;
        if (entry->type == ENTRY_FILE && owner != part->part.rank)
            g_ptr_array_remove_index(part->entries, i);
    }
    return part;
}

int part_deliver(struct store *store, const struct commit *commit, struct error *error)
{
    auto_record struct record *save = NULL;
    auto_manifest struct manifest *part = own_files(commit->manifest);
    int rc = record_load(store, commit->directory, commit->name, &save, error);
    if (rc < 0 || !part_round_is_open(save, &part->round))
        return rc;

    g_autofree char *name = record_part_name(commit->name, &part->round, part->part.rank);
    struct commit delivery = {.directory = commit->directory,
                              .name = name,
                              .manifest = part,
                              .origins = commit->origins,
                              .source = commit->source,
                              .tags = commit->tags,
                              .whole = save};
    auto_record struct record *record = NULL;
    return archive_commit(store, &delivery, &record, error);
}

static int give_up(struct record *record, void *context, struct error *error G_GNUC_UNUSED)
{
    g_autoptr(GHashTable) committed = record_files(context);
    bool leftovers = false;
    FOR_EACH (struct manifest, manifest, record->manifests) {
        manifest->state = MANIFEST_REPLACED;
        for (guint i = manifest->entries->len; i-- > 0;) {
            const struct entry *entry = manifest->entries->pdata[i];
            if (entry->type != ENTRY_FILE || !g_hash_table_contains(committed, entry->id.text))
                leftovers |= entry->type == ENTRY_FILE;
            else
                g_ptr_array_remove_index(manifest->entries, i);
        }
    }
    if (!leftovers)
        g_ptr_array_set_size(record->manifests, 0);
    return leftovers || record->etag;
}

int part_dissolve(struct store *store, struct record **part, const struct record *save,
                  struct error *error)
{
    int rc = record_update(store, part, give_up, (void *)save, error);
    if (rc < 0 || !(*part)->etag)
        return rc;
    return archive_tidy(store, part, &(struct tidying){0}, error);
}

int part_withdraw(struct store *store, const char *directory, const char *name,
                  const struct manifest *part, struct error *error)
{
    auto_record struct record *save = NULL;
    int rc = record_load(store, directory, name, &save, error);
    if (rc < 0)
        return rc;
    if (part_round_is_open(save, &part->round)) {
        g_autofree char *folder = part_folder(&part->round);
        g_autofree char *key = message_rank_key(folder, part->part.rank, "lost");
        return message_write(store, key, json_object(), error);
    }

    g_autofree char *part_name = record_part_name(name, &part->round, part->part.rank);
    auto_record struct record *record = NULL;
    rc = record_load(store, directory, part_name, &record, error);
    if (rc < 0)
        return rc;
    /* Uploads may have finished after the leader deleted the part's record, so list the files again
     * for deletion. The empty ETag protects other rounds' uploads to the same keys. */
    struct manifest *own = own_files(part);
    g_autoptr(GHashTable) sent =
        manifest_paths(record->manifests->len ? record->manifests->pdata[0] : NULL);
    FOR_EACH (struct entry, entry, own->entries) {
        g_autofree char *key = record_own_key(record, entry);
        const struct entry *earlier = g_hash_table_lookup(sent, entry->path);
        if (earlier && earlier->owner)
            entry_set_object(entry, earlier);
        else if (entry->type == ENTRY_FILE)
            entry_set_object(
                entry, &(struct entry){.key = key, .etag = "", .block_size = entry->block_size});
    }
    g_ptr_array_set_size(record->manifests, 0);
    g_ptr_array_add(record->manifests, own);
    return part_dissolve(store, &record, save, error);
}
