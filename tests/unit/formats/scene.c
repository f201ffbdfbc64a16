#include "tests/unit/formats/scene.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <zip.h>

#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"
#include "formats/match.h"

static char *root;
static int root_fd;
static GHashTable *flags; /* path to the characters before it */
static time_t now;

int scene_setup(void **state)
{
    (void)state;
    root = g_dir_make_tmp("ckptfs-formats-XXXXXX", NULL);
    root_fd = root ? open(root, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    flags = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    return root_fd < 0;
}

int scene_teardown(void **state)
{
    (void)state;
    scene_make("");
    close(root_fd);
    int rc = rmdir(root);
    g_free(root);
    g_hash_table_unref(flags);
    return rc;
}

int scene_fd(void)
{
    return root_fd;
}

static void make_directory(const char *path)
{
    g_autofree char *absolute = g_build_filename(root, path, NULL);
    assert_int_equal(g_mkdir_with_parents(absolute, 0700), 0);
}

void scene_write(const char *path, const void *data, size_t length)
{
    g_autofree char *parent = path_parent(path);
    make_directory(parent);
    auto_close int fd = file_open_beneath(root_fd, path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    assert_int_equal(file_write_exactly(fd, data, length, 0), 0);
    now++;
    assert_int_equal(futimens(fd, (struct timespec[]){{.tv_sec = now}, {.tv_sec = now}}), 0);
}

void scene_truncate(const char *path, int64_t length)
{
    auto_close int fd = file_open_beneath(root_fd, path, O_WRONLY, 0);
    assert_int_equal(ftruncate(fd, length), 0);
}

GBytes *scene_real_file(const char *name)
{
    g_autofree char *path = g_build_filename(REAL_FILES, name, NULL);
    char *data = NULL;
    gsize length = 0;
    assert_true(g_file_get_contents(path, &data, &length, NULL));
    return g_bytes_new_take(data, length);
}

void scene_write_zip(const char *path, const char *entries, GBytes *contents)
{
    g_autofree char *absolute = g_build_filename(root, path, NULL);
    zip_t *zip = zip_open(absolute, ZIP_CREATE | ZIP_TRUNCATE, NULL);
    assert_non_null(zip);
    g_auto(GStrv) names = g_strsplit(entries, " ", 0);
    for (unsigned i = 0; names[i]; i++) {
        zip_source_t *source =
            zip_source_buffer(zip, g_bytes_get_data(contents, NULL), g_bytes_get_size(contents), 0);
        assert_int_equal(zip_file_add(zip, names[i], source, 0), i);
        assert_int_equal(zip_set_file_compression(zip, i, ZIP_CM_STORE, 0), 0);
    }
    assert_int_equal(zip_close(zip), 0);
}

void scene_write_torch_zip(const char *path, const void *pickle, size_t length)
{
    g_autoptr(GBytes) contents = g_bytes_new_static(pickle, length);
    scene_write_zip(path, "archive/data.pkl", contents);
}

static const char *usual_contents(const char *path)
{
    static const char *const contents[][2] = {
        {".*\\.safetensors", "<whole.safetensors"},
        {".*\\.(pt|pth|bin|pkl|ckpt)", "<whole.pt"},
        {".*\\.metadata", "<dcp/.metadata"},
        {".*\\.distcp", "<dcp/__0_0.distcp"},
        {".*-unfinished", "="},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(contents); i++)
        if (match_whole(contents[i][0], path))
            return contents[i][1];
    return "={}";
}

static void make_file(const char *word)
{
    /* Names such as epoch=0-step=2.ckpt have the sign too. */
    g_autofree char *path = match_group("(.*?)(?:<.*|(?<!epoch|step|loss)=.*)?", word);
    size_t prefix = strspn(path, "~!?");
    g_hash_table_insert(flags, g_strdup(path + prefix), g_strndup(path, prefix));
    const char *contents = word[strlen(path)] ? word + strlen(path) : usual_contents(path);
    g_autoptr(GBytes) bytes = *contents == '<' ? scene_real_file(contents + 1)
                                               : g_bytes_new(contents + 1, strlen(contents + 1));
    scene_write(path + prefix, g_bytes_get_data(bytes, NULL), g_bytes_get_size(bytes));
}

void scene_make(const char *description)
{
    g_autoptr(GPtrArray) names = NULL;
    assert_int_equal(file_list(root_fd, "", &names), 0);
    FOR_EACH (char, name, names)
        assert_int_equal(file_remove_tree(root_fd, name), 0);
    g_hash_table_remove_all(flags);

    g_auto(GStrv) words = g_strsplit(description, " ", 0);
    for (char **word = words; *word; word++) {
        g_auto(GStrv) link = g_strsplit(*word, "->", 2);
        if (link[1])
            assert_int_equal(symlinkat(link[1], root_fd, link[0]), 0);
        else if (g_str_has_suffix(*word, "/"))
            make_directory(*word);
        else
            make_file(*word);
    }
}

static void collect_files(const char *path, GArray *files, GStringChunk *paths)
{
    struct stat status;
    assert_int_equal(fstatat(root_fd, path, &status, AT_SYMLINK_NOFOLLOW), 0);
    if (S_ISREG(status.st_mode)) {
        const char *set = g_hash_table_lookup(flags, path) ?: "";
        struct save_file file = {.path = g_string_chunk_insert(paths, path),
                                 .inherited = strchr(set, '~'),
                                 .replaced = strchr(set, '!'),
                                 .stub = strchr(set, '?')};
        g_array_append_val(files, file);
    } else if (S_ISDIR(status.st_mode)) {
        g_autoptr(GPtrArray) names = NULL;
        assert_int_equal(file_list(root_fd, path, &names), 0);
        FOR_EACH (char, name, names) {
            g_autofree char *child = path_join(path, name);
            collect_files(child, files, paths);
        }
    }
}

void scene_inspect(const char *name, const char *previous_layout, struct inspection *inspection)
{
    struct classifier *classifier = NULL;
    auto_classification struct classification classification = {0};
    g_autoptr(GPtrArray) members = NULL;
    assert_int_equal(classifier_new(NULL, &classifier, NULL), 0);
    assert_int_equal(classify_entry(classifier, root_fd, name, &classification), 0);
    assert_int_equal(classify_members(classifier, root_fd, classification.save, &members), 0);
    classifier_free(classifier);
    if (members->len == 0)
        fail_msg("%s belongs to no save", name);

    g_autoptr(GArray) files = g_array_new(false, false, sizeof(struct save_file));
    g_autoptr(GStringChunk) paths = g_string_chunk_new(1024);
    FOR_EACH (char, member, members)
        collect_files(member, files, paths);
    struct save save = {EXTENT_WHOLE,        root_fd,    members,
                        (void *)files->data, files->len, previous_layout};
    assert_int_equal(inspect_save(&save, inspection), 0);
}

char *scene_join(const GPtrArray *names)
{
    GString *joined = g_string_new(NULL);
    FOR_EACH (char, name, names)
        g_string_append_printf(joined, "%s%s", joined->len ? " " : "", name);
    return g_string_free(joined, false);
}
