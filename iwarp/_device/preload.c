/* Passes what libibverbs and librdmacm ask of the kernel to the supervisor of `iwarp run`.
 *
 * An open device file is a Unix socket, so the supervisor sees it close exactly when the kernel's
 * driver would. files.py is the other end, and describes the messages.
 */
#undef _FORTIFY_SOURCE /* which would define some of these functions itself */
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/netlink.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

_Static_assert(sizeof(void *) == 8, "the forms that end in 64 are taken to be the same functions");

#define EXPORTED __attribute__((visibility("default")))
#define ALSO(name, alias) __asm__(".globl " #alias "\n.set " #alias ", " #name)

/* The function that ours stands in front of. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *_Atomic found;                                                                \
        if (!found)                                                                                \
            found = dlsym(RTLD_NEXT, #name);                                                       \
        (__typeof__(name) *)found;                                                                 \
    })

enum { MOST_FDS = 1 << 20, LARGEST_RESPONSE = 1024 };
enum { WRITE = 'w', MAP = 'm', DOORBELL = 'd' };
enum { POST_SEND = 28 }; /* rdma_cm's commands stop short of this number */

static char root[PATH_MAX];           /* the supervisor's folder */
static _Atomic ino_t inodes[MOST_FDS]; /* of the device files that have been opened */

/* Another library's constructor may run before ours, and look for the device. */
static bool has_root(void)
{
    const char *given = *root ? NULL : getenv("IWARP_DEVICE");
    if (given)
        snprintf(root, sizeof root, "%s", given);
    return *root;
}

__attribute__((constructor)) static void find_root(void)
{
    has_root(); /* now, since the program may clear its environment */
    NEXT(write); /* now, since a signal handler may be the first to call it */
}

static int fail(int error)
{
    errno = error;
    return -1;
}

/* ---- Paths ---- */

static bool begins(const char *path, const char *prefix)
{
    const char *volatile given = path; /* it may be null, whatever libc's headers promise */
    return given && !strncmp(given, prefix, strlen(prefix)) && has_root();
}

/* Gives `path`, or the one in the supervisor's folder that stands for it. */
static const char *moved(const char *path, char *room)
{
    const bool is_ours = begins(path, "/dev/infiniband") || begins(path, "/sys/class/infiniband");
    return is_ours && snprintf(room, PATH_MAX, "%s%s", root, path) < PATH_MAX ? room : path;
}

/* The room is taken only when it may be needed, since some threads have very small stacks. */
#define MOVED(path)                                                                                \
    (begins(path, "/dev/inf") || begins(path, "/sys/class/inf") ? moved(path, alloca(PATH_MAX))    \
                                                                : (path))

/* The descriptor may have been closed and its number used again, which we do not see. */
static bool is_device(int fd)
{
    struct stat status;
    if (fd < 0 || fd >= MOST_FDS || !inodes[fd])
        return false;
    if (!syscall(SYS_fstat, fd, &status) && S_ISSOCK(status.st_mode) && status.st_ino == inodes[fd])
        return true;
    inodes[fd] = 0;
    return false;
}

/* It goes by way of a descriptor, since a socket's address is too short for some paths. */
static int open_device(const char *path, int flags)
{
    const int place = NEXT(openat)(AT_FDCWD, path, O_PATH | O_CLOEXEC);
    if (place < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/thread-self/fd/%d", place);
    struct stat status;
    const int fd = socket(AF_UNIX, SOCK_SEQPACKET | (flags & O_CLOEXEC ? SOCK_CLOEXEC : 0), 0);
    const bool is_open = fd >= 0 && !connect(fd, (struct sockaddr *)&address, sizeof address) &&
                         !fcntl(fd, F_SETFL, flags & O_NONBLOCK) &&
                         !syscall(SYS_fstat, fd, &status);
    const int error = is_open ? EMFILE : errno == ECONNREFUSED ? ENODEV : errno;
    close(place);
    if (is_open && fd < MOST_FDS) {
        inodes[fd] = status.st_ino;
        return fd;
    }
    if (fd >= 0)
        close(fd);
    return fail(error);
}

static mode_t mode_of(int flags, va_list rest)
{
    return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

static bool names_device(const char *path, int flags)
{
    return begins(path, "/dev/infiniband/") && !(flags & (O_DIRECTORY | O_PATH));
}

EXPORTED int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = mode_of(flags, rest);
    va_end(rest);
    if (names_device(path, flags))
        return open_device(MOVED(path), flags);
    return NEXT(open)(MOVED(path), flags, mode);
}
ALSO(open, open64);

EXPORTED int __open_2(const char *path, int flags)
{
    return open(path, flags);
}
ALSO(__open_2, __open64_2);

EXPORTED int openat(int folder, const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = mode_of(flags, rest);
    va_end(rest);
    if (names_device(path, flags))
        return open_device(MOVED(path), flags);
    return NEXT(openat)(folder, MOVED(path), flags, mode);
}
ALSO(openat, openat64);

EXPORTED FILE *fopen(const char *path, const char *mode)
{
    return NEXT(fopen)(MOVED(path), mode);
}
ALSO(fopen, fopen64);

EXPORTED DIR *opendir(const char *path)
{
    return NEXT(opendir)(MOVED(path));
}

EXPORTED int access(const char *path, int mode)
{
    return NEXT(access)(MOVED(path), mode);
}

EXPORTED int stat(const char *path, struct stat *status)
{
    return NEXT(stat)(MOVED(path), status);
}
ALSO(stat, stat64);

EXPORTED int lstat(const char *path, struct stat *status)
{
    return NEXT(lstat)(MOVED(path), status);
}
ALSO(lstat, lstat64);

EXPORTED int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status)
{
    return NEXT(statx)(folder, MOVED(path), flags, mask, status);
}

/* The libraries insist on a character device, with the number that sysfs gives. */
EXPORTED int fstat(int fd, struct stat *status)
{
    return is_device(fd) ? stat("/dev/null", status) : NEXT(fstat)(fd, status);
}
ALSO(fstat, fstat64);

/* Code that was built for glibc before 2.33 calls these two in their place. */
EXPORTED int __xstat(int version, const char *path, struct stat *status)
{
    return (int)syscall(SYS_newfstatat, AT_FDCWD, MOVED(path), status, 0);
}
ALSO(__xstat, __xstat64);

EXPORTED int __fxstat(int version, int fd, struct stat *status)
{
    return is_device(fd) ? __xstat(version, "/dev/null", status) : (int)syscall(SYS_fstat, fd, status);
}
ALSO(__fxstat, __fxstat64);

/* Without netlink, the libraries look in sysfs. */
EXPORTED int socket(int family, int type, int protocol)
{
    if (family == AF_NETLINK && protocol == NETLINK_RDMA && has_root())
        return fail(EPROTONOSUPPORT);
    return NEXT(socket)(family, type, protocol);
}

/* ---- Requests ---- */

struct reply {
    int32_t error;
    uint32_t is_drained; /* the file is to stop being readable */
    uint64_t address;    /* where the response goes */
    char response[LARGEST_RESPONSE];
};

union control {
    struct cmsghdr header;
    char room[CMSG_SPACE(2 * sizeof(int))];
};

static int send_request(int fd, char kind, const void *data, size_t size, const int *fds, size_t count)
{
    struct iovec pieces[] = {{&kind, 1}, {(void *)data, size}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 2};
    union control control = {.header = {CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    if (count) {
        memcpy(CMSG_DATA(&control.header), fds, count * sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    }
    while (sendmsg(fd, &message, MSG_NOSIGNAL) < 0) {
        if (errno != EAGAIN && errno != EINTR)
            return errno == EPIPE ? EIO : errno;
        poll(&(struct pollfd){fd, POLLOUT}, 1, -1);
    }
    return 0;
}

/* Returns an error number. `given` is set to a descriptor that comes with the reply. */
static int take_reply(int channel, int fd, int *given)
{
    struct reply reply;
    union control control;
    struct iovec piece = {&reply, sizeof reply};
    struct msghdr message = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t size;
    while ((size = recvmsg(channel, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR)
        continue;
    if ((size -= (ssize_t)offsetof(struct reply, response)) < 0)
        return EIO;
    if (message.msg_flags & MSG_CTRUNC)
        return EMFILE;
    if (CMSG_FIRSTHDR(&message)) { /* a response that names a descriptor begins with it */
        memcpy(given, CMSG_DATA(&control.header), sizeof *given);
        memcpy(reply.response, given, sizeof *given);
    }
    if (size)
        memcpy((void *)reply.address, reply.response, (size_t)size);
    if (reply.is_drained)
        recv(fd, &(char){0}, 1, MSG_DONTWAIT);
    return reply.error;
}

/* Each request brings a socket for its reply, since threads and processes may share the file. It
 * also brings this process's memory, which no rule forbids a process to open for itself. */
static int request(int fd, char kind, const void *data, size_t size, int *given)
{
    int channel[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel))
        return errno;
    const int memory = NEXT(open)("/proc/thread-self/mem", O_RDWR | O_CLOEXEC);
    int error = send_request(fd, kind, data, size, (int[]){channel[1], memory}, memory < 0 ? 1 : 2);
    close(channel[1]);
    if (memory >= 0)
        close(memory);
    error = error ? error : take_reply(channel[0], fd, given);
    close(channel[0]);
    return error;
}

static int without_cancellation(int fd, char kind, const void *data, size_t size, int *given)
{
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    const int error = kind == DOORBELL ? send_request(fd, kind, data, size, NULL, 0)
                                       : request(fd, kind, data, size, given);
    pthread_setcancelstate(state, NULL);
    return error;
}

EXPORTED ssize_t write(int fd, const void *data, size_t size)
{
    if (!is_device(fd))
        return NEXT(write)(fd, data, size);
    const uint32_t doorbell = POST_SEND;
    const bool rings = size >= sizeof doorbell && !memcmp(data, &doorbell, sizeof doorbell);
    int error, given;
    /* The peek waits as the kernel would: O_NONBLOCK, signals and cancellation all apply to it. */
    while ((error = without_cancellation(fd, rings ? DOORBELL : WRITE, data, size, &given)) == EAGAIN)
        if (recv(fd, &(char){0}, 1, MSG_PEEK) < 0)
            return -1;
    return error ? fail(error) : (ssize_t)size;
}

static void *_Atomic next_mmap;

__attribute__((constructor)) static void find_mmap(void)
{
    next_mmap = dlsym(RTLD_NEXT, "mmap");
}

EXPORTED void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    if (!next_mmap) /* an allocator may call this first, and `dlsym` may call the allocator */
        return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
    __typeof__(mmap) *next = next_mmap;
    if (flags & MAP_ANONYMOUS || !is_device(fd))
        return next(address, size, protection, flags, fd, offset);
    int ring = -1;
    if ((errno = without_cancellation(fd, MAP, &offset, sizeof offset, &ring)))
        return MAP_FAILED;
    void *mapped = next(address, size, protection, flags, ring, 0);
    close(ring);
    return mapped;
}
ALSO(mmap, mmap64);

/* ---- Two functions of libibverbs ---- */

/* A library that was loaded with RTLD_LOCAL can be found only by way of the one that needs it. */
static void *verbs_function(const char *name, void *ours, void *caller)
{
    Dl_info about;
    void *found = dlsym(RTLD_NEXT, name), *library = NULL;
    if (!found && dladdr(caller, &about))
        library = dlopen(about.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (library) {
        found = dlsym(library, name);
        dlclose(library);
    }
    if (!found || found == ours)
        found = (library = dlopen("libibverbs.so.1", RTLD_LAZY)) ? dlsym(library, name) : NULL;
    if (!found)
        errno = ENOSYS;
    return found;
}

#define VERBS(name) ((__typeof__(name) *)verbs_function(#name, name, __builtin_return_address(0)))

EXPORTED void **ibv_get_device_list(int *count)
{
    static atomic_bool has_advised;
    __typeof__(ibv_get_device_list) *next = VERBS(ibv_get_device_list);
    void **devices = next ? next(count) : NULL;
    if (has_root() && devices && !*devices && !atomic_exchange(&has_advised, true))
        fputs("iwarp: libibverbs has no provider for the device: install rdma-core's rxe provider,"
              " which Debian has in ibverbs-providers\n", stderr);
    return devices;
}

/* The start of libibverbs' `struct ibv_context`, which programs' inline functions have fixed. */
struct context {
    void *device, *earlier_operations[11];
    int (*poll_cq)(void *cq, int most, void *completions);
};

static int (*_Atomic providers_poll_cq)(void *cq, int most, void *completions);

enum { STREAM = 3, LONG_WAIT = 1000, POLLS_PER_NAP = 16 };
enum { GLANCE = 20000, NAP = 100000, TIME_SLICE = 1000000 }; /* in nanoseconds */

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void nap(long nanoseconds)
{
    /* libc's would let the thread be cancelled here */
    syscall(SYS_nanosleep, &(struct timespec){0, nanoseconds}, NULL);
}

/* On a busy machine a yield gives a whole time slice away, while a sleeper is soon run again. So
 * after a slow yield the thread sleeps instead, for ten times as long as it lost. */
static void give_way(void)
{
    static _Thread_local int64_t busy_until;
    const int64_t start = now();
    if (start < busy_until) {
        nap(GLANCE);
        return;
    }
    sched_yield();
    const int64_t lost = now() - start;
    if (lost > TIME_SLICE)
        busy_until = start + 10 * (lost < 20 * TIME_SLICE ? lost : 20 * TIME_SLICE);
}

/* A program that spins on its queue would starve the supervisor, which is to fill it. So it gives
 * way. That still fills a core. So it also naps now and then, where a little delay costs nothing:
 * when completions have been coming in a stream, or none has come for long. */
static int poll_cq(void *cq, int most, void *completions)
{
    static _Thread_local unsigned long taken, misses;
    const int count = providers_poll_cq(cq, most, completions);
    if (count > 0) {
        taken = (misses ? 0 : taken) + (unsigned)count;
        misses = 0;
    } else if (++misses % POLLS_PER_NAP == 2 && (taken >= STREAM || misses > LONG_WAIT)) {
        nap(NAP);
    } else if (misses > 1 && taken >= STREAM) {
        sched_yield(); /* a slow one went to the supervisor, which has much to do */
    } else if (misses > 1) {
        give_way();
    }
    return count;
}

EXPORTED struct context *ibv_open_device(void *device)
{
    __typeof__(ibv_open_device) *next = VERBS(ibv_open_device);
    struct context *context = next ? next(device) : NULL;
    if (!has_root() || !context)
        return context;
    __typeof__(poll_cq) *none = NULL;
    atomic_compare_exchange_strong(&providers_poll_cq, &none, context->poll_cq);
    if (context->poll_cq == providers_poll_cq)
        context->poll_cq = poll_cq;
    return context;
}

/* ---- For the supervisor: what Python lacks ---- */

EXPORTED ssize_t iwarp_read_process(pid_t pid, void *address, void *buffer, size_t size)
{
    return process_vm_readv(pid, &(struct iovec){buffer, size}, 1, &(struct iovec){address, size}, 1, 0);
}

EXPORTED void iwarp_barrier(void)
{
    atomic_thread_fence(memory_order_seq_cst);
}
