#include "backends/s3/auth/keyring.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/scope.h"

#define DUE_MARGIN (15 * MINUTE)
#define URGENT_MARGIN (10 * MINUTE)
#define SHORTEST_PAUSE (250 * MILLISECOND)
#define LONGEST_PAUSE (30 * SECOND)

/* The margins shrink for short-lived credentials, which would otherwise be renewed for every
 * request. */
enum s3_urgency s3_urgency(int64_t lifetime, int64_t left)
{
    if (left <= MIN(URGENT_MARGIN, MAX(lifetime, 0) / 3))
        return S3_URGENT;
    return left <= MIN(DUE_MARGIN, lifetime / 2) ? S3_DUE : S3_FRESH;
}

int s3_keyring_init(struct s3_keyring *keyring, const struct s3_profile_source *where,
                    const struct s3_asker *asker, struct error *error)
{
    *keyring = (struct s3_keyring){.where = where, .asker = *asker, .lifetime = INT64_MAX};
    pthread_mutex_init(&keyring->mutex, NULL);
    clock_condition_init(&keyring->renewed);
    g_autoptr(S3Source) source = NULL;
    int rc = s3_source_find(where, asker->region, &source, error);
    if (rc < 0)
        return rc;
    keyring->first_kind = source->kind;
    keyring->current = g_steal_pointer(&source->keys);
    return 0;
}

void s3_keyring_destroy(struct s3_keyring *keyring)
{
    g_clear_pointer(&keyring->current, s3_credentials_unref);
    pthread_cond_destroy(&keyring->renewed);
    pthread_mutex_destroy(&keyring->mutex);
}

static int64_t time_left(const struct s3_keyring *keyring)
{
    if (!keyring->current || (keyring->rejected && keyring->current->issued))
        return 0;
    int64_t expiry = keyring->current->expiry;
    return expiry ? expiry - clock_wall() - *keyring->asker.clock_offset : INT64_MAX;
}

static enum s3_urgency urgency(const struct s3_keyring *keyring)
{
    return keyring->rejected ? S3_URGENT : s3_urgency(keyring->lifetime, time_left(keyring));
}

/* The files are read again, since they may have been edited. */
static int ask(const struct s3_keyring *keyring, bool worked_before, struct s3_credentials **fresh,
               struct error *error)
{
    g_autoptr(S3Source) source = NULL;
    int rc = s3_source_find(keyring->where, keyring->asker.region, &source, error);
    if (rc < 0)
        return rc;
    /* A profile that is briefly empty while it is rewritten must not switch the mount to the
     * machine's role. */
    bool of_machine = source->kind == S3_SOURCE_CONTAINER || source->kind == S3_SOURCE_INSTANCE;
    if (of_machine && source->kind != keyring->first_kind)
        return error_set(error, -EACCES, "the profile no longer has credentials: put them back");
    source->guessed &= !worked_before;
    return s3_source_ask(source, &keyring->asker, fresh, error);
}

/* Lets go of the mutex meanwhile. */
static void renew(struct s3_keyring *keyring)
{
    bool worked_before = keyring->current != NULL;
    struct s3_credentials *fresh = NULL;
    struct error reason = {""};
    keyring->renewing = true;
    pthread_mutex_unlock(&keyring->mutex);
    int rc = ask(keyring, worked_before, &fresh, &reason);
    pthread_mutex_lock(&keyring->mutex);

    if (rc == 0) {
        g_clear_pointer(&keyring->current, s3_credentials_unref);
        keyring->current = fresh;
        keyring->rejected = false;
        keyring->lifetime = time_left(keyring);
    } else if (worked_before && keyring->failure == 0 && rc != -ECANCELED) {
        log_warning("cannot renew the S3 credentials, and will keep trying: %s", reason.message);
    }
    int64_t pause = keyring->rejected ? 0 : time_left(keyring) / 8;
    keyring->next_try = clock_steady() + CLAMP(pause, SHORTEST_PAUSE, LONGEST_PAUSE);
    keyring->failure = rc;
    keyring->reason = reason;
    keyring->renewing = false;
    pthread_cond_broadcast(&keyring->renewed);
}

/* While renewals are failing, requests do not wait for the next one unless the credentials have
 * expired. */
static bool must_wait(const struct s3_keyring *keyring)
{
    return keyring->failure < 0 ? time_left(keyring) <= 0 : urgency(keyring) == S3_URGENT;
}

int s3_keyring_get(struct s3_keyring *keyring, struct s3_credentials **credentials,
                   struct error *error)
{
    LOCK_SCOPE(&keyring->mutex);
    while (keyring->renewing && must_wait(keyring))
        pthread_cond_wait(&keyring->renewed, &keyring->mutex);
    if (!keyring->renewing && urgency(keyring) != S3_FRESH && clock_steady() >= keyring->next_try)
        renew(keyring);
    /* What a source has just issued is sent even if it looks expired: our clock may be wrong. */
    if (keyring->failure < 0 && time_left(keyring) <= 0)
        return error_set(error, keyring->failure, "%s", keyring->reason.message);
    *credentials = s3_credentials_ref(keyring->current);
    return 0;
}

bool s3_keyring_reject(struct s3_keyring *keyring, const struct s3_credentials *refused)
{
    pthread_mutex_lock(&keyring->mutex);
    if (keyring->current == refused && !keyring->rejected) {
        keyring->rejected = true;
        keyring->next_try = 0;
    }
    pthread_mutex_unlock(&keyring->mutex);
    g_autoptr(S3Credentials) fresh = NULL;
    return s3_keyring_get(keyring, &fresh, NULL) < 0 || !s3_credentials_equal(fresh, refused);
}
