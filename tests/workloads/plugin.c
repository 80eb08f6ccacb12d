/* A library for `stacks plugin`. */
static volatile long sink;

void plugin_work(long rounds)
{
	while (rounds--)
		sink += rounds;
}
