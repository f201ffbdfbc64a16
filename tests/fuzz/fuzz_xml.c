#include "base/xml.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    g_autoptr(Xml) root = xml_parse((const char *)data, size);
    if (root)
        FOR_EACH (struct xml, child, root->children) {
            const char *key = xml_text(child, "Key");
            g_assert(!key || g_utf8_validate(key, -1, NULL));
        }
    return 0;
}
