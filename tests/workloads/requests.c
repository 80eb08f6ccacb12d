/*
 * Serves requests of a known kind, each between request_start() and request_end().
 *
 *   requests chase BYTES LOADS   follows one cycle through BYTES, LOADS dependent loads a request
 *   requests random BYTES LOADS  the same, but each load picks any line with equal chance
 *   requests mixed BYTES LOADS   the same as random, and then as long again of arithmetic
 *   requests scan BYTES          reads BYTES in order
 *   requests arithmetic MICROS   touches no memory
 *   requests dialled MICROS FILE the same, times the first byte of FILE
 *   requests counted ROUNDS      runs two instructions a round
 *   requests faults PAGES        touches that many fresh pages of shared memory
 *   requests idle                serves nothing
 *
 * It prints "ready", and stops after $REQUESTS requests or ten minutes.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

struct line {
	struct line *next;
	char rest[56];
};

static volatile uint64_t sink;
static volatile uint8_t *dial;

NOINLINE void request_start(void)
{
	__asm__ volatile("nop");
}

NOINLINE void request_end(void)
{
	__asm__ volatile("nop; nop");
}

/* Sattolo's shuffle, which makes one cycle through every line. */
static struct line *make_cycle(size_t count)
{
	size_t bytes = count * sizeof(struct line);
	struct line *lines = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (lines == MAP_FAILED)
		exit(1);
	madvise(lines, bytes, MADV_NOHUGEPAGE);
	for (size_t i = 0; i < count; i++)
		lines[i].next = &lines[i];
	for (size_t i = count - 1; i > 0; i--) {
		size_t j = random() % i;
		struct line *held = lines[i].next;

		lines[i].next = lines[j].next;
		lines[j].next = held;
	}
	return lines;
}

NOINLINE struct line *chase(struct line *at, size_t loads)
{
	while (loads--)
		at = at->next;
	sink = (uintptr_t)at;
	return at;
}

/* Each address depends on the load before it. */
NOINLINE void random_chase(struct line *lines, size_t count, size_t loads)
{
	static uint64_t state = 1;
	uint64_t x = state;

	while (loads--)
		x = x * 0x5851f42d4c957f2d + 1 + ((uintptr_t)lines[(x >> 32) * count >> 32].next & 1);
	state = x;
}

NOINLINE void scan(struct line *lines, size_t count)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < count; i++)
		sum += (uintptr_t)lines[i].next;
	sink = sum;
}

NOINLINE void arithmetic(size_t rounds)
{
	uint64_t x = sink;

	while (rounds--)
		x = (x ^ x >> 29) * 0x9e3779b97f4a7c15 + 1;
	sink = x;
}

NOINLINE void counted(size_t rounds)
{
#ifdef __aarch64__
	__asm__ volatile("1: subs %0, %0, 1; b.ne 1b" : "+r"(rounds) : : "cc");
#else
	__asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds) : : "cc");
#endif
}

NOINLINE void faults(size_t pages)
{
	static volatile char *shared;

	if (!shared)
		shared = mmap(NULL, pages * 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (size_t page = 0; page < pages; page++)
		shared[page * 4096] = 1;
	madvise((void *)shared, pages * 4096, MADV_DONTNEED);
	usleep(1000);
}

NOINLINE void dialled(size_t rounds)
{
	arithmetic(rounds * *dial);
}

static size_t rounds_for(double micros)
{
	clock_t start = clock();

	arithmetic(20000000);
	return micros * 20000000 / ((clock() - start) * 1e6 / CLOCKS_PER_SEC);
}

static double nanos_of_chase(struct line *lines, size_t count, size_t loads)
{
	struct timespec start, end;

	clock_gettime(CLOCK_MONOTONIC, &start);
	random_chase(lines, count, loads);
	clock_gettime(CLOCK_MONOTONIC, &end);
	return (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
}

int main(int argc, char **argv)
{
	const char *kind = argc > 1 ? argv[1] : "", *limit = getenv("REQUESTS");
	size_t size = argc > 2 ? strtoull(argv[2], NULL, 0) : 0, loads = argc > 3 ? strtoull(argv[3], NULL, 0) : 0;
	size_t count = size / sizeof(struct line), rounds = 0;
	struct line *lines = loads || !strcmp(kind, "scan") ? make_cycle(count) : NULL;
	struct line *at = strcmp(kind, "chase") ? NULL : lines;
	void (*work)(size_t) = !strcmp(kind, "counted") ? counted : !strcmp(kind, "faults") ? faults : arithmetic;

	if (!strcmp(kind, "dialled")) {
		work = dialled;
		dial = mmap(NULL, 1, PROT_READ, MAP_SHARED, open(argv[3], O_RDONLY), 0);
	}
	if (!strcmp(kind, "arithmetic") || work == dialled)
		size = rounds_for(size);
	if (!strcmp(kind, "mixed"))
		rounds = rounds_for(nanos_of_chase(lines, count, 4000 * loads) / 4e6);
	alarm(600);
	puts("ready");
	fflush(stdout);
	if (!size)
		return pause();
	for (uint64_t left = limit ? strtoull(limit, NULL, 0) : UINT64_MAX; left; left--) {
		request_start();
		if (!lines)
			work(size);
		else if (at)
			at = chase(at, loads);
		else if (loads)
			random_chase(lines, count, loads);
		else
			scan(lines, count);
		if (rounds)
			arithmetic(rounds);
		request_end();
	}
	return 0;
}
