/* Checks that the torch.save files of several ranks belong together. */
#include <stdatomic.h>

#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/export/torch_file.h"

static const struct pickle_value *find_step(const struct torch_file *file)
{
    static const char *const keys[] = {"global_steps", "global_step", "step"};
    const struct pickle_value *found = NULL;
    for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
        found = found ?: pickle_lookup(pickle_root(file->pickle), keys[i]);
    /* An optimizer's state has one for each parameter. */
    FOR_EACH (struct pickle_value, value, pickle_values(file->pickle))
        found = found ?: pickle_lookup(value, "exp_avg") ? pickle_lookup(value, "step") : NULL;
    return found;
}

/* Only equality matters, so a tensor's bits stand for its value. */
static int read_step(const struct torch_file *file, uint64_t *step, struct error *error)
{
    const struct pickle_value *value = find_step(file);
    g_autoptr(Tensor) tensor = tensor_new();
    tensor->name = g_strdup("step");
    int rc = pickle_size(value, step) ? 0 : torch_describe(file, value, tensor, error);
    if (rc <= 0 || tensor->obstacle || tensor->shape.rank > 0 || tensor->dtype->size > sizeof *step)
        return MIN(rc, 0);
    struct piece *piece = tensor->pieces->pdata[0];
    return torch_find_piece(tensor, piece, error)
               ?: source_read(piece->source, step, tensor->dtype->size, piece->start, error);
}

int torch_check_step(const struct torch_file *file, _Atomic uint64_t *step, struct error *error)
{
    uint64_t own = 0;
    uint64_t others = 0;
    int rc = read_step(file, &own, error);
    if (rc < 0 || own == 0 || atomic_compare_exchange_strong(step, &others, own) || others == own)
        return rc;
    return error_set(error, EXPORT_DAMAGED, "%s and another rank's file are from different steps",
                     file->source->path);
}

int torch_add_twin(struct catalog *catalog, const struct torch_file *file,
                   const struct pickle_value *value, const char *name, struct error *error)
{
    g_autoptr(Tensor) twin = tensor_new();
    twin->name = g_strdup(name);
    int rc = torch_describe(file, value, twin, error);
    if (rc > 0 && !twin->obstacle)
        g_ptr_array_add(catalog->twins, g_steal_pointer(&twin));
    return MIN(rc, 0);
}
