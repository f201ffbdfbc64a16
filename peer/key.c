#include "peer/key.h"

#include <errno.h>
#include <gnutls/abstract.h>
#include <gnutls/crypto.h>
#include <gnutls/x509.h>

#define SUBJECT "CN=ckptfs peer"
#define SHA256_LENGTH 32

G_DEFINE_AUTO_CLEANUP_FREE_FUNC(gnutls_x509_privkey_t, gnutls_x509_privkey_deinit, NULL)
G_DEFINE_AUTO_CLEANUP_FREE_FUNC(gnutls_x509_crt_t, gnutls_x509_crt_deinit, NULL)
G_DEFINE_AUTO_CLEANUP_FREE_FUNC(gnutls_pubkey_t, gnutls_pubkey_deinit, NULL)

static void datum_clear(gnutls_datum_t *datum)
{
    gnutls_free(datum->data);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(gnutls_datum_t, datum_clear)

char *peer_fingerprint(const void *certificate, size_t length)
{
    g_auto(gnutls_pubkey_t) key = NULL;
    g_auto(gnutls_datum_t) encoded = {0};
    guchar digest[SHA256_LENGTH];
    gnutls_datum_t given = {(unsigned char *)certificate, (unsigned)length};
    if (gnutls_pubkey_init(&key) < 0 ||
        gnutls_pubkey_import_x509_raw(key, &given, GNUTLS_X509_FMT_DER, 0) < 0 ||
        gnutls_pubkey_export2(key, GNUTLS_X509_FMT_DER, &encoded) < 0 ||
        gnutls_hash_fast(GNUTLS_DIG_SHA256, encoded.data, encoded.size, digest) < 0)
        return NULL;
    return g_base64_encode(digest, sizeof digest);
}

/* Nobody checks its dates, so that the nodes' clocks do not matter. */
static int certify(gnutls_x509_crt_t certificate, gnutls_x509_privkey_t secret)
{
    int rc;
    if ((rc = gnutls_x509_crt_set_version(certificate, 3)) < 0 ||
        (rc = gnutls_x509_crt_set_serial(certificate, "\x01", 1)) < 0 ||
        (rc = gnutls_x509_crt_set_dn(certificate, SUBJECT, NULL)) < 0 ||
        (rc = gnutls_x509_crt_set_activation_time(certificate, 0)) < 0 ||
        (rc = gnutls_x509_crt_set_expiration_time(certificate, (time_t)-1)) < 0 ||
        (rc = gnutls_x509_crt_set_key(certificate, secret)) < 0)
        return rc;
    return gnutls_x509_crt_sign2(certificate, certificate, secret, GNUTLS_DIG_SHA256, 0);
}

int peer_key_make(struct peer_key *key, struct error *error)
{
    g_auto(gnutls_x509_privkey_t) secret = NULL;
    g_auto(gnutls_x509_crt_t) certificate = NULL;
    g_auto(gnutls_datum_t) secret_text = {0};
    g_auto(gnutls_datum_t) text = {0};
    g_auto(gnutls_datum_t) binary = {0};
    unsigned curve = GNUTLS_CURVE_TO_BITS(GNUTLS_ECC_CURVE_SECP256R1);
    int rc;
    if ((rc = gnutls_x509_privkey_init(&secret)) < 0 ||
        (rc = gnutls_x509_privkey_generate(secret, GNUTLS_PK_ECDSA, curve, 0)) < 0 ||
        (rc = gnutls_x509_crt_init(&certificate)) < 0 || (rc = certify(certificate, secret)) < 0 ||
        (rc = gnutls_x509_privkey_export2_pkcs8(secret, GNUTLS_X509_FMT_PEM, NULL,
                                                GNUTLS_PKCS_PLAIN, &secret_text)) < 0 ||
        (rc = gnutls_x509_crt_export2(certificate, GNUTLS_X509_FMT_PEM, &text)) < 0 ||
        (rc = gnutls_x509_crt_export2(certificate, GNUTLS_X509_FMT_DER, &binary)) < 0)
        return error_set(error, -EIO, "cannot make a key for the job: %s", gnutls_strerror(rc));
    *key = (struct peer_key){g_strndup((char *)secret_text.data, secret_text.size),
                             g_strndup((char *)text.data, text.size),
                             peer_fingerprint(binary.data, binary.size)};
    return 0;
}

void peer_key_clear(struct peer_key *key)
{
    g_free(key->secret);
    g_free(key->certificate);
    g_free(key->fingerprint);
    *key = (struct peer_key){0};
}
