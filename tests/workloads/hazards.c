/*
 * Does things that have misled other profilers.
 *
 *   hazards brief COUNT       starts that many processes, one after another, each busy for $MS milliseconds
 *   hazards orphan            forks, and the parent exits
 *   hazards headless          the main thread starts another and exits
 *   hazards swap A B PROGRAM  calls work_a in A, unloads it, calls work_b in B, and runs `PROGRAM spin`
 *   hazards hidden            in a static function that follows an exported one
 *   hazards large             under a frame of 128 KiB
 *   hazards sort              in a callback of qsort
 *   hazards paths             down 4,096 paths, each of which ends in a leaf that tells its parity
 *   hazards spin              in planted_spin
 *
 * It prints "ready", and works for $MS milliseconds of CPU time.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef SPIN
#define SPIN planted_spin
#endif
#define APART __attribute__((noinline))
#define REPEAT(work) for (clock_t end = clock() + length; clock() < end;) work
#define BURN(rounds) for (long i = 0; i < (rounds); i++) sink += i ^ __LINE__

static volatile long sink;
static clock_t length;

APART void SPIN(void) { BURN(1000000); }
APART void exported_neighbour(void) { sink++; }
APART static void hidden(void) { BURN(1000000); }
APART void even_leaf(void) { BURN(20000); }
APART void odd_leaf(void) { BURN(20000); }

APART void large_frame(void)
{
	volatile char local[128 << 10];

	local[sink & 0xffff] = 1;
	SPIN();
	sink += local[0];
}

APART int compare_slowly(const void *a, const void *b)
{
	BURN(100000);
	return *(const char *)a - *(const char *)b;
}

void turn_left(unsigned path, int odd), turn_right(unsigned path, int odd);

/* `path` has a 1 above its twelve turns. Each function ends with a store, so that no call becomes a jump. */
#define TURN(path, odd) (path == 1 ? (odd ? odd_leaf() : even_leaf()) : path & 1 ? turn_left(path >> 1, !odd) : turn_right(path >> 1, odd))
APART void turn_left(unsigned path, int odd) { TURN(path, odd); sink += 1; }
APART void turn_right(unsigned path, int odd) { TURN(path, odd); sink += 2; }

static void *work(void *unused)
{
	REPEAT(SPIN());
	return unused;
}

static void use_library(const char *path, const char *name)
{
	void *library = dlopen(path, RTLD_NOW);
	void (*call)(long) = dlsym(library, name);

	REPEAT(call(1000000));
	dlclose(library);
}

int main(int argc, char **argv)
{
	const char *kind = argc > 1 ? argv[1] : "";
	pthread_t thread;

	length = atol(getenv("MS") ?: "60000") * (CLOCKS_PER_SEC / 1000);
	alarm(120);
	puts("ready");
	fflush(stdout);
	if (!strcmp(kind, "brief")) {
		for (int left = atoi(argv[2]); left; left--, wait(NULL))
			if (!fork())
				execl(argv[0], argv[0], "spin", NULL);
	} else if (!strcmp(kind, "orphan")) {
		if (!fork())
			work(NULL);
	} else if (!strcmp(kind, "headless")) {
		pthread_create(&thread, NULL, work, NULL);
		pthread_exit(NULL);
	} else if (!strcmp(kind, "swap")) {
		use_library(argv[2], "work_a");
		use_library(argv[3], "work_b");
		execl(argv[4], argv[4], "spin", NULL);
	} else if (!strcmp(kind, "hidden")) {
		REPEAT(hidden());
	} else if (!strcmp(kind, "large")) {
		REPEAT(large_frame());
	} else if (!strcmp(kind, "sort")) {
		REPEAT(qsort((char[]){ "unsorted" }, 8, 1, compare_slowly));
	} else if (!strcmp(kind, "paths")) {
		REPEAT(turn_right(4096 | random() % 4096, 0));
	} else {
		work(NULL);
	}
	return 0;
}
