#include "peer/roster.h"

#include "base/scope.h"
#include "peer/address.h"

#define FINGERPRINT_LENGTH 44
#define BASE64_DIGITS G_CSET_A_2_Z G_CSET_a_2_z G_CSET_DIGITS "+/="

json_t *peer_to_json(const struct peer *peer)
{
    return json_pack("{ss ss ss ss}", "node", peer->node, "address", peer->address, "key",
                     peer->fingerprint, "writer", peer->writer);
}

static bool add_peer(struct roster *roster, unsigned rank)
{
    struct peer *peer = &roster->peers[rank];
    if (json_unpack(json_array_get(roster->list, rank), "{ss ss ss ss}", "node", &peer->node,
                    "address", &peer->address, "key", &peer->fingerprint, "writer",
                    &peer->writer) < 0 ||
        !address_is_valid(peer->address) || strlen(peer->fingerprint) != FINGERPRINT_LENGTH ||
        strspn(peer->fingerprint, BASE64_DIGITS) != FINGERPRINT_LENGTH)
        return false;
    g_hash_table_add(roster->by_writer, (char *)peer->writer);
    return g_hash_table_insert(roster->by_fingerprint, (char *)peer->fingerprint, peer);
}

struct roster *roster_new(json_t *list, unsigned rank, const struct peer_key *key)
{
    size_t nodes = json_array_size(list);
    if (rank >= nodes || nodes > ROSTER_MAX_NODES)
        return NULL;
    struct roster *roster = g_atomic_rc_box_new(struct roster);
    *roster = (struct roster){
        .nodes = (unsigned)nodes,
        .rank = rank,
        .peers = g_new0(struct peer, nodes),
        .key = {g_strdup(key->secret), g_strdup(key->certificate), g_strdup(key->fingerprint)},
        .list = json_deep_copy(list),
        .by_fingerprint = g_hash_table_new(g_str_hash, g_str_equal),
        .by_writer = g_hash_table_new(g_str_hash, g_str_equal),
    };
    bool sound = true;
    for (unsigned other = 0; sound && other < nodes; other++)
        sound = add_peer(roster, other);
    if (sound && roster_find(roster, key->fingerprint) == (int)rank)
        return roster;
    roster_unref(roster);
    return NULL;
}

struct roster *roster_ref(struct roster *roster)
{
    return g_atomic_rc_box_acquire(roster);
}

static void roster_clear(void *item)
{
    struct roster *roster = item;
    g_hash_table_unref(roster->by_fingerprint);
    g_hash_table_unref(roster->by_writer);
    g_free(roster->peers);
    json_decref(roster->list);
    peer_key_clear(&roster->key);
}

void roster_unref(struct roster *roster)
{
    if (roster)
        box_release(roster, roster_clear);
}

json_t *roster_to_json(const struct roster *roster)
{
    return json_pack("{so ss ss ss}", "list", json_deep_copy(roster->list), "secret",
                     roster->key.secret, "certificate", roster->key.certificate, "key",
                     roster->key.fingerprint);
}

struct roster *roster_from_json(json_t *json, unsigned rank)
{
    json_t *list;
    struct peer_key key;
    if (json_unpack(json, "{so ss ss ss}", "list", &list, "secret", &key.secret, "certificate",
                    &key.certificate, "key", &key.fingerprint) < 0)
        return NULL;
    return roster_new(list, rank, &key);
}

int roster_find(const struct roster *roster, const char *fingerprint)
{
    const struct peer *peer = g_hash_table_lookup(roster->by_fingerprint, fingerprint);
    return peer ? (int)(peer - roster->peers) : -1;
}

bool roster_has_writer(const struct roster *roster, const struct token *writer)
{
    return g_hash_table_contains(roster->by_writer, writer->text);
}

char *roster_describe(const struct roster *roster, unsigned rank)
{
    const struct peer *peer = &roster->peers[rank];
    return g_strdup_printf("rank %u (%s) at %s", rank, peer->node, peer->address);
}
