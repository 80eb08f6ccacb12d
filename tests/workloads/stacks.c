/*
 * Spends its time under known stacks, with no frame pointers.
 *
 *   stacks split [LENGTH]   three_parts and one_part, 3:1
 *   stacks deep FRAMES      under that many calls of descend
 *   stacks signal           in a handler that interrupts wait_for_signal
 *   stacks clock            through the PLT into the vDSO
 *   stacks syscall          in the kernel
 *   stacks thread           in a second thread
 *   stacks plugin PATH      in a library that it loads after starting
 *   stacks naps             off the CPU in long_nap and short_nap, 3:1
 *
 * It prints "ready", and stops after $ROUNDS rounds or ten minutes.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Each ends with a store, so that no call becomes a jump. */
#define FUNCTION(name, body)                          \
	__attribute__((noinline)) void name(long arg) \
	{                                             \
		body;                                 \
		sink += __LINE__;                     \
	}

static volatile uint64_t sink;
static const char *argument;

static inline __attribute__((always_inline)) uint64_t inlined_mix(uint64_t x)
{
	return (x ^ x >> 29) * 0x9e3779b97f4a7c15 + 1;
}

FUNCTION(spin, uint64_t x = sink; while (arg--) x = inlined_mix(x); sink = x)
FUNCTION(three_parts, spin(3 * arg))
FUNCTION(one_part, spin(arg))
FUNCTION(descend, arg > 1 ? descend(arg - 1) : spin(1000000))
FUNCTION(wait_for_signal, raise(SIGUSR1))
FUNCTION(read_clock, struct timespec now; while (arg--) clock_gettime(CLOCK_MONOTONIC, &now))
FUNCTION(call_kernel, while (arg--) getppid())
FUNCTION(long_nap, usleep(3 * arg))
FUNCTION(short_nap, usleep(arg))
FUNCTION(use_plugin, ((void (*)(long))dlsym(dlopen(argument, RTLD_NOW), "plugin_work"))(arg))

static void on_signal(int number)
{
	spin(1000000);
	sink += number;
}

static void *second_thread(void *unused)
{
	spin(50000000);
	return unused;
}

int main(int argc, char **argv)
{
	const char *kind = argc > 1 ? argv[1] : "", *limit = getenv("ROUNDS");
	pthread_t thread;

	argument = argc > 2 ? argv[2] : "0";
	signal(SIGUSR1, on_signal);
	alarm(600);
	puts("ready");
	fflush(stdout);
	for (uint64_t left = limit ? strtoull(limit, NULL, 0) : UINT64_MAX; left; left--) {
		if (!strcmp(kind, "split")) {
			/* Uneven, so that a sampler's period can't keep step with it. */
			long length = atol(argument) ?: 20000, rounds = length + random() % length;

			three_parts(rounds);
			one_part(rounds);
		} else if (!strcmp(kind, "deep")) {
			descend(atol(argument));
		} else if (!strcmp(kind, "signal")) {
			wait_for_signal(0);
		} else if (!strcmp(kind, "clock")) {
			read_clock(100000);
		} else if (!strcmp(kind, "syscall")) {
			call_kernel(10000);
		} else if (!strcmp(kind, "plugin")) {
			use_plugin(1000000);
		} else if (!strcmp(kind, "naps")) {
			long_nap(10000);
			short_nap(10000);
		} else if (!pthread_create(&thread, NULL, second_thread, NULL)) {
			pthread_join(thread, NULL);
		}
	}
	return 0;
}
