/* Takes exactly 37 page faults whenever the program opens a file named "faults". */
#define _GNU_SOURCE
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CURRENT_FOLDER (-100)

int open64(const char *path, int flags, int mode)
{
	const char *name = strrchr(path, '/');

	if (name && !strcmp(name, "/faults")) {
		volatile char *pages = mmap(NULL, 37 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		for (int i = 0; i < 37; i++)
			pages[i * 4096] = 1;
		munmap((void *)pages, 37 * 4096);
	}
	return syscall(SYS_openat, CURRENT_FOLDER, path, flags, mode);
}

/* This is the function's name in musl. */
int open(const char *path, int flags, int mode) __attribute__((alias("open64")));
