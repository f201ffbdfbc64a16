#include "formats/torch_zip.h"
#include "formats/zip_file.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    auto_close int fd = fuzz_file(data, size);
    g_autoptr(Pickle) pickle = NULL;
    struct error error;
    fuzz_expect_verdict(torch_zip_check(fd, &pickle, &error));
    fuzz_expect_verdict(zip_file_check(fd, "model.zip", &error));
    fuzz_expect_verdict(zip_file_check(fd, "model.keras", &error));
    return 0;
}
