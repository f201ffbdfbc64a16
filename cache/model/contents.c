#include "cache/model/contents.h"

#include "backends/archive/sweep.h"
#include "cache/disk/held.h"
#include "cache/model/replicas.h"

static bool any_is_sealed(const GPtrArray *holders, bool saves_only)
{
    FOR_EACH (struct holder, holder, holders)
        if (!holder->archived && (!saves_only || holder->manifest->kind != KIND_LOOSE))
            return true;
    return false;
}

static void remove_holders(struct cache *cache, const struct unit *unit,
                           const struct manifest *manifest, bool archived)
{
    FOR_EACH (struct entry, entry, manifest->entries) {
        GPtrArray *holders = g_hash_table_lookup(cache->contents, entry->content.text);
        if (!holders)
            continue;
        for (guint i = holders->len; i-- > 0;) {
            const struct holder *holder = holders->pdata[i];
            if (holder->unit == unit && holder->entry == entry && holder->archived == archived)
                g_ptr_array_remove_index(holders, i);
        }
        if (!archived && !any_is_sealed(holders, false) && !replicas_keep(cache, &entry->content))
            held_note_candidate(cache->disk, &entry->content);
        if (holders->len == 0)
            g_hash_table_remove(cache->contents, entry->content.text);
    }
}

static void add_holders(struct cache *cache, struct unit *unit, const struct manifest *manifest,
                        bool archived)
{
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (!entry->content.text[0] || (archived && !entry->etag))
            continue;
        GPtrArray *holders = g_hash_table_lookup(cache->contents, entry->content.text);
        if (!holders) {
            holders = g_ptr_array_new_full(2, g_free);
            g_hash_table_insert(cache->contents, g_strdup(entry->content.text), holders);
        }
        struct holder holder = {unit, manifest, entry, archived};
        g_ptr_array_add(holders, g_memdup2(&holder, sizeof holder));
    }
}

/* `manifests` begins with `local` that are sealed or being sent. The others are archived. */
static bool is_among(const GPtrArray *manifests, guint local, const void *manifest, bool archived)
{
    for (guint i = archived ? local : 0; i < (archived ? manifests->len : local); i++)
        if (manifests->pdata[i] == manifest)
            return true;
    return false;
}

void contents_update(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    g_autoptr(GPtrArray) before = unit->indexed;
    guint local_before = unit->indexed_local;
    GPtrArray *now = unit->indexed = manifest_array_new();
    if (unit->sealed)
        g_ptr_array_add(now, manifest_ref(unit->sealed));
    if (unit->sending && unit->sending != unit->sealed)
        g_ptr_array_add(now, manifest_ref(unit->sending));
    guint local = unit->indexed_local = now->len;
    if (unit->record)
        FOR_EACH (struct manifest, manifest, unit->record->manifests)
            if (manifest->state != MANIFEST_INTENT)
                g_ptr_array_add(now, manifest_ref(manifest));

    for (guint i = 0; i < now->len; i++)
        if (!is_among(before, local_before, now->pdata[i], i >= local))
            add_holders(cache, unit, now->pdata[i], i >= local);
    for (guint i = 0; i < before->len; i++)
        if (!is_among(now, local, before->pdata[i], i >= local_before))
            remove_holders(cache, unit, before->pdata[i], i >= local_before);
}

const GPtrArray *contents_holders(struct cache *cache, const struct token *content)
{
    CHECK_LOCKED(cache);
    static const GPtrArray none;
    const GPtrArray *holders = g_hash_table_lookup(cache->contents, content->text);
    return holders ? holders : &none;
}

const struct holder *contents_source(struct cache *cache, const struct token *content)
{
    CHECK_LOCKED(cache);
    const struct holder *source = NULL;
    const GPtrArray *holders = contents_holders(cache, content);
    FOR_EACH (struct holder, holder, holders)
        if (holder->archived && (!source || holder->manifest->state == MANIFEST_CURRENT))
            source = holder;
    return source;
}

bool contents_are_sealed(struct cache *cache, const struct token *content, bool saves_only)
{
    CHECK_LOCKED(cache);
    return any_is_sealed(contents_holders(cache, content), saves_only) ||
           replicas_keep(cache, content);
}

bool contents_were_synced(struct cache *cache, const struct token *content)
{
    CHECK_LOCKED(cache);
    return contents_are_sealed(cache, content, true) || contents_source(cache, content);
}

bool contents_fit_size(struct cache *cache, const struct token *content, uint64_t size)
{
    CHECK_LOCKED(cache);
    const GPtrArray *holders = contents_holders(cache, content);
    return holders->len == 0 || ((struct holder *)holders->pdata[0])->entry->size == size;
}

bool contents_are_local(struct cache *cache, const struct token *content)
{
    CHECK_LOCKED(cache);
    struct held held = held_look(cache->disk, content);
    return held.exists && !held.stub;
}

/* Whether other nodes can also see these bytes through an object other than that of `entry`. */
static bool is_current_elsewhere(const GPtrArray *holders, const struct entry *entry)
{
    FOR_EACH (struct holder, holder, holders)
        if (holder->archived && holder->manifest->state == MANIFEST_CURRENT &&
            !token_equal(&holder->entry->id, &entry->id))
            return true;
    return false;
}

static bool may_have_name(const struct unit *unit, const struct token *content)
{
    return !unit->plan.named || g_hash_table_contains(unit->plan.named, content->text);
}

bool contents_await_census(const struct unit *unit)
{
    if (!unit_is_removed(unit) || unit->plan.named)
        return false;
    FOR_EACH (struct manifest, manifest, unit->indexed)
        if (manifest->entries->len > MANY_FILES)
            return true;
    return false;
}

void contents_take_census(struct cache *cache, struct unit *unit)
{
    g_autoptr(GPtrArray) manifests = NULL;
    unsigned returns;
    {
        LOCK_SCOPE(&cache->lock);
        manifests = g_ptr_array_ref(unit->indexed);
        returns = unit->returns;
    }
    g_autoptr(GHashTable) named = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (struct manifest, manifest, manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (held_look(cache->disk, &entry->content).names > 0)
                g_hash_table_add(named, g_strdup(entry->content.text));
    LOCK_SCOPE(&cache->lock);
    if (contents_await_census(unit) && unit->returns == returns)
        unit->plan.named = g_steal_pointer(&named);
}

static bool is_needed(struct cache *cache, const struct unit *unit, const struct entry *entry)
{
    const GPtrArray *holders = contents_holders(cache, &entry->content);
    if (!entry->content.text[0] || is_current_elsewhere(holders, entry))
        return false;
    if (cache->is_being_fetched(cache, &entry->content))
        return true;
    bool sealed = contents_are_sealed(cache, &entry->content, false);
    if (!sealed && !may_have_name(unit, &entry->content))
        return false;
    struct held held = held_look(cache->disk, &entry->content);
    return (!held.exists || held.stub) && (held.names > 0 || sealed);
}

GHashTable *contents_needed_from(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    GHashTable *needed = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    if (!unit->record)
        return needed;
    /* An object that the current manifest shares is never deleted, so it is not listed as
     * needed. */
    g_autoptr(GHashTable) shared = g_hash_table_new(g_str_hash, g_str_equal);
    const struct manifest *current = record_find(unit->record, MANIFEST_CURRENT);
    if (current && unit->kind != KIND_LOOSE)
        FOR_EACH (struct entry, entry, current->entries)
            g_hash_table_add(shared, entry->id.text);
    FOR_EACH (struct manifest, manifest, unit->record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->etag && !g_hash_table_contains(shared, entry->id.text) &&
                is_needed(cache, unit, entry))
                g_hash_table_add(needed, g_strdup(entry->id.text));
    return needed;
}

GHashTable *contents_copied_from(struct cache *cache, const struct unit *unit)
{
    GHashTable *copied = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (struct manifest, manifest, unit->record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (is_current_elsewhere(contents_holders(cache, &entry->content), entry))
                g_hash_table_add(copied, g_strdup(entry->id.text));
    return copied;
}

static bool is_sealed_by(struct cache *cache, const struct token *content, const struct unit *unit)
{
    const GPtrArray *holders = contents_holders(cache, content);
    FOR_EACH (struct holder, holder, holders)
        if (holder->unit == unit && holder->manifest == unit->sealed)
            return true;
    return false;
}

static bool has_same_files(struct cache *cache, const struct unit *unit,
                           const struct manifest *manifest)
{
    int difference = 0;
    FOR_EACH (struct entry, entry, unit->sealed->entries)
        difference += entry->type == ENTRY_FILE;
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (entry->type == ENTRY_FILE && !is_sealed_by(cache, &entry->content, unit))
            return false;
        difference -= entry->type == ENTRY_FILE;
    }
    return difference == 0;
}

struct unit *contents_predecessor(struct cache *cache, const struct manifest *manifest)
{
    CHECK_LOCKED(cache);
    struct unit *latest = NULL;
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (entry->type != ENTRY_FILE)
            continue;
        const GPtrArray *holders = contents_holders(cache, &entry->content);
        FOR_EACH (struct holder, holder, holders)
            if (unit_is_removed(holder->unit) && holder->manifest == holder->unit->sealed &&
                (!latest || (unit_is_due(holder->unit) && !unit_is_due(latest))) &&
                has_same_files(cache, holder->unit, manifest))
                latest = holder->unit;
        break;
    }
    return latest;
}

/* Asking whether an heir is archived takes a pass over its files, so the last answer is kept. */
struct heir {
    const struct unit *unit;
    bool archived;
};

static enum succession succession_of(struct cache *cache, const struct unit *unit,
                                     const struct entry *entry, struct heir *last)
{
    enum succession best = SUCCESSION_NONE;
    bool claimed = false;
    const GPtrArray *holders = contents_holders(cache, &entry->content);
    FOR_EACH (struct holder, holder, holders) {
        const struct unit *heir = holder->unit;
        if (heir == unit || unit_is_removed(heir) || holder->manifest != heir->sealed)
            continue;
        claimed = true;
        if (heir != last->unit)
            *last = (struct heir){heir, unit_data_is_archived(heir)};
        if (last->archived)
            return SUCCESSION_COMPLETE;
        /* Some stores refuse a key where a file and a directory would share a name. */
        if (unit_is_due(heir) && heir->task.failure != -ENOTDIR && heir->task.failure != -EISDIR)
            best = SUCCESSION_PENDING;
    }
    bool unsealed = !claimed && may_have_name(unit, &entry->content) &&
                    held_look(cache->disk, &entry->content).names > 0;
    return unsealed ? SUCCESSION_UNSETTLED : best;
}

enum succession contents_succession(struct cache *cache, const struct unit *unit,
                                    const struct manifest *manifest)
{
    CHECK_LOCKED(cache);
    bool seen[SUCCESSION_COMPLETE + 1] = {false};
    struct heir last = {0};
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (entry->type == ENTRY_FILE)
            seen[entry->content.text[0] ? succession_of(cache, unit, entry, &last)
                                        : SUCCESSION_NONE] = true;
        if (seen[SUCCESSION_UNSETTLED])
            return SUCCESSION_UNSETTLED;
    }
    if (seen[SUCCESSION_PENDING])
        return SUCCESSION_PENDING;
    return seen[SUCCESSION_NONE] ? SUCCESSION_NONE : SUCCESSION_COMPLETE;
}
