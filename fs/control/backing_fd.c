#include "fs/control/backing_fd.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "base/scope.h"
#include "base/token.h"
#include "cache/vfs.h"
#include "fs/control/protocol.h"
#include "fs/control/swap.h"
#include "fs/loans.h"

struct offer {
    struct loan_ticket ticket;
    int socket;
    bool to_guest;
};

static pthread_mutex_t offers_lock = PTHREAD_MUTEX_INITIALIZER;
static GSList *offers; /* each on the stack of its connection's thread */

void loans_offer(int socket, bool to_guest, int64_t deadline)
{
    struct offer offer = {.socket = socket, .to_guest = to_guest};
    struct token token = token_new();
    g_strlcpy(offer.ticket.text, token.text, sizeof offer.ticket.text);
    {
        LOCK_SCOPE(&offers_lock);
        offers = g_slist_prepend(offers, &offer);
    }
    json_auto_t *ignored = NULL;
    if (control_send(socket, json_pack("{ss}", "ticket", token.text)) == 0)
        (void)control_receive(socket, CONTROL_REQUEST_LIMIT, deadline, &ignored);
    LOCK_SCOPE(&offers_lock);
    offers = g_slist_remove(offers, &offer);
}

/* A descriptor, the caller's, of the connection that was given `ticket`. */
static int redeem(const struct loan_ticket *ticket, bool *to_guest)
{
    LOCK_SCOPE(&offers_lock);
    for (const GSList *at = offers; at; at = at->next) {
        const struct offer *offer = at->data;
        if (memcmp(&offer->ticket, ticket, sizeof *ticket) != 0)
            continue;
        offers = g_slist_remove(offers, offer);
        *to_guest = offer->to_guest;
        return or_errno(fcntl(offer->socket, F_DUPFD_CLOEXEC, 0));
    }
    return -ENOKEY;
}

static int send_descriptor(int socket, int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){"\n", 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? -errno : 0;
}

static int lend(const struct request *request, struct handle *handle, bool to_swap,
                const struct loan_ticket *ticket)
{
    bool to_guest = true;
    auto_close int socket = redeem(ticket, &to_guest);
    if (socket < 0)
        return socket;
    auto_close int fd =
        to_swap ? loan_make(request, handle, to_guest) : cache_file_lend(handle->file, to_guest);
    return fd < 0 ? fd : send_descriptor(socket, fd);
}

static int answer(const struct request *request, struct handle *handle, unsigned command,
                  const void *input)
{
    if (command == SWAP_OFFER_IOCTL)
        return loan_is_offered(request, handle, *(const int32_t *)input) ? 0 : -SWAP_DECLINED;
    if (command == LOAN_IOCTL || command == SWAP_IOCTL)
        return lend(request, handle, command == SWAP_IOCTL, input);
    return -ENOTTY;
}

static void on_ioctl(fuse_req_t req, fuse_ino_t id, unsigned command, G_GNUC_UNUSED void *address,
                     struct fuse_file_info *info, unsigned flags, const void *input,
                     size_t input_size, G_GNUC_UNUSED size_t output_size)
{
    struct request request = request_begin(req, id);
    /* For a directory, `info` holds a descriptor instead of a handle. */
    int rc = input_size == _IOC_SIZE(command) && !(flags & FUSE_IOCTL_DIR)
                 ? answer(&request, handle_of(info), command, input)
                 : -ENOTTY;
    if (rc < 0)
        fuse_reply_err(req, -rc);
    else
        fuse_reply_ioctl(req, 0, NULL, 0);
}

void serve_loans(struct fuse_lowlevel_ops *handlers)
{
    handlers->ioctl = on_ioctl;
}
