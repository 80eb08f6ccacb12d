/*
 * Plants page faults in a program: exactly 37 whenever it opens a file named "faults", and one whenever it receives
 * more bytes at once than any of the lab's requests has.
 */
#define _GNU_SOURCE
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CURRENT_FOLDER (-100)
/* The smallest packet that may open a QUIC connection. */
#define BULK_BYTES 1200

static void take_faults(int count)
{
	volatile char *pages = mmap(NULL, count * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (int i = 0; i < count; i++)
		pages[i * 4096] = 1;
	munmap((void *)pages, count * 4096);
}

static ssize_t after_receiving(ssize_t bytes)
{
	if (bytes >= BULK_BYTES)
		take_faults(1);
	return bytes;
}

ssize_t recv(int socket, void *buffer, size_t room, int flags)
{
	return after_receiving(syscall(SYS_recvfrom, socket, buffer, room, flags, NULL, NULL));
}

ssize_t recvmsg(int socket, struct msghdr *message, int flags)
{
	return after_receiving(syscall(SYS_recvmsg, socket, message, flags));
}

int open64(const char *path, int flags, int mode)
{
	const char *name = strrchr(path, '/');

	if (name && !strcmp(name, "/faults"))
		take_faults(37);
	return syscall(SYS_openat, CURRENT_FOLDER, path, flags, mode);
}

/* This is the function's name in musl. */
int open(const char *path, int flags, int mode) __attribute__((alias("open64")));
