/* Reads Python's pickles, protocols 2 to 5, into plain values. Nothing is imported or called: a
 * call is recorded as a PICKLE_OBJECT. Time and memory are bounded by the limits below.
 *
 * Values are shared where the pickle shares them, and so can form cycles. Either go through
 * pickle_values(), or stop a recursive walk at PICKLE_MAX_DEPTH and PICKLE_MAX_OPERATIONS. */
#pragma once

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

#define PICKLE_MAX_SIZE ((size_t)32 * 1024 * 1024)
#define PICKLE_MAX_VALUES 1000000
#define PICKLE_MAX_OPERATIONS 4000000
#define PICKLE_MAX_DEPTH 1000
/* For pickle_read_large(). */
#define PICKLE_LARGE_SIZE ((size_t)1 << 30)
#define PICKLE_LARGE_VALUES 16000000

enum pickle_kind {
    PICKLE_NONE,
    PICKLE_BOOLEAN,     /* integer */
    PICKLE_INTEGER,     /* integer */
    PICKLE_BIG_INTEGER, /* text: little-endian two's complement, over 64 bits */
    PICKLE_FLOAT,       /* real */
    PICKLE_STRING,      /* text: meant to be UTF-8, but not checked */
    PICKLE_BYTES,       /* text */
    PICKLE_TUPLE,       /* items */
    PICKLE_LIST,        /* items */
    PICKLE_SET,         /* items */
    PICKLE_DICT,        /* pairs */
    PICKLE_GLOBAL,      /* global */
    PICKLE_OBJECT,      /* object; also pairs or items, if its class is a dict or a list */
    PICKLE_PERSISTENT,  /* id */
};

struct pickle_value {
    enum pickle_kind kind;
    uint16_t depth;
    bool shared;      /* it may have more than one holder */
    GPtrArray *items; /* NULL if there are none */
    GPtrArray *pairs; /* key, value, key, value...; NULL if there are none */
    union {
        int64_t integer;
        double real;
        struct {
            const char *data; /* not terminated */
            size_t length;
        } text;
        struct {
            const struct pickle_value *module, *name; /* strings */
        } global;
        struct {
            const struct pickle_value *callable, *arguments;
            const struct pickle_value *state; /* or NULL */
        } object;
        const struct pickle_value *id;
    };
};

/* Owns its values. */
struct pickle;

/* Reads the first pickle in `bytes`, and keeps a reference to them. -EBADMSG if they end before it
 * does; -ENOTSUP if it is past a limit or makes no sense. */
int pickle_read(GBytes *bytes, struct pickle **pickle);

/* Sees each object as soon as it has its state. A result of 0 or more replaces the object as a
 * PICKLE_INTEGER, and frees what it held: a pickle of millions of records then stays small. */
struct pickle_digester {
    int64_t (*digest)(void *context, const struct pickle_value *object);
    void *context;
};

/*
 * The same with far higher limits, for a process that has only this to do. `digester` may be NULL.
 */
int pickle_read_large(GBytes *bytes, const struct pickle_digester *digester,
                      struct pickle **pickle);
void pickle_free(struct pickle *pickle);
typedef struct pickle Pickle;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Pickle, pickle_free)

const struct pickle_value *pickle_root(const struct pickle *pickle);
/* Every value, once. */
const GPtrArray *pickle_values(const struct pickle *pickle);

/* These accept NULL and values of any kind, and then give NULL or false. */
const struct pickle_value *pickle_item(const struct pickle_value *sequence, size_t index);
const struct pickle_value *pickle_lookup(const struct pickle_value *mapping, const char *key);
bool pickle_is_string(const struct pickle_value *value, const char *text);
/* Whether `value` is made by a global of this name, from whichever module. */
bool pickle_is_object(const struct pickle_value *value, const char *name);
/* A copy for the caller. NULL also if it is longer than a path can be or holds a zero byte. */
char *pickle_string(const struct pickle_value *value);
/* False also if it is negative. */
bool pickle_size(const struct pickle_value *value, uint64_t *size);
