/* What a peer and rank 0 tell each other about replicas. The peer sends a *statement* of all that
 * it has whenever that changes, and gets the *plan* back. Neither depends on earlier messages, so
 * either side may restart. docs/formats.md describes the JSON, which is untrusted. Pure. */
#pragma once

#include "job/replica_set.h"

/* A node's part of a save that has not committed. */
struct offer {
    struct notice *save;      /* NOTICE_DUE if it is due, or protected although superseded */
    struct token fingerprint; /* empty unless the part is sealed and in the tree */
    int64_t saved_at;         /* as part_written_at() */
    bool writing;             /* it will soon be sealed, or torn */
    struct manifest *part;    /* only if the plan asked for it */
};

/* A part of a set that is whole and durable on the node. */
struct holding {
    struct replica_set *set;
    unsigned part; /* the rank that it belonged to in the set's job */
    bool own;
    struct manifest *outline; /* only in an enrolment, for part 0 */
    bool due;                 /* only in an enrolment: as the last plan said */
};

struct statement {
    int64_t seen; /* the serial of the last plan that the node had acted on */
    GPtrArray *offers;
    GPtrArray *holdings;
    char *trouble; /* for people: why it cannot keep or fetch a part; or NULL */
};

struct statement *statement_new(void);
/* Accepts NULL. */
void statement_free(struct statement *statement);
typedef struct statement node_statement;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(node_statement, statement_free)

/* These copy or reference what they are given. */
void statement_add_offer(struct statement *statement, const struct offer *offer);
void statement_add_holding(struct statement *statement, const struct holding *holding);

json_t *statement_to_json(const struct statement *statement);
/* Leaves out what is malformed. `json` may be NULL. */
struct statement *statement_from_json(json_t *json, const char *run);

enum set_state {
    SET_KEPT,    /* the nodes keep what they have of it */
    SET_COPYING, /* and partners fetch what they lack */
    SET_SAFE,    /* every part is on its owner and on all its partners */
    SET_DROPPED,
};

struct planned_set {
    struct replica_set *set;
    enum set_state state;
    struct token fingerprint; /* of the part that this node is to keep; or empty */
    struct manifest *outline; /* which rank 0 is to keep; or NULL */
    unsigned owners;          /* bit N is set if placement_owner(N) of this node has a part */
    char *why;                /* for people: why it is not safe; or NULL */
    bool due;                 /* a later save does not make up for it */
};

/* One node's share of the plan. */
struct plan {
    int64_t serial;
    GPtrArray *asked; /* notices of the saves whose parts rank 0 wants to see */
    GPtrArray *sets;  /* struct planned_set */
};

struct plan *plan_new(void);
/* Accepts NULL. */
void plan_free(struct plan *plan);
typedef struct plan replica_plan;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(replica_plan, plan_free)

/* Copies or references what it is given. */
void plan_add(struct plan *plan, const struct planned_set *planned);
/* Borrowed, or NULL. */
const struct planned_set *plan_find(const struct plan *plan, const struct token *set);

json_t *plan_to_json(const struct plan *plan);
/* Leaves out what is malformed. */
struct plan *plan_from_json(json_t *json, const char *run);
