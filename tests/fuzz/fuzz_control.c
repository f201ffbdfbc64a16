#include <sys/socket.h>

#include "base/path.h"
#include "fs/control/protocol.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) < 0 ||
        send(ends[0], data, size, MSG_DONTWAIT) < 0)
        g_error("cannot send the input");
    close(ends[0]);
    auto_close int fd = ends[1];
    json_auto_t *message = NULL;
    struct control_request request = {0};
    struct error error;
    if (control_receive(fd, CONTROL_REQUEST_LIMIT, CONTROL_NO_TIMEOUT, &message) == 0 &&
        control_read_request(message, &request, &error) == 0)
        g_assert(!*request.path || path_is_plain(request.path));
    g_free(request.path);
    return 0;
}
