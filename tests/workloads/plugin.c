/* A library for `stacks plugin` and `hazards swap`. */
#ifndef WORK
#define WORK plugin_work
#endif

static volatile long sink;

void WORK(long rounds)
{
	while (rounds--)
		sink += rounds;
}
