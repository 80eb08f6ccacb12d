// Code whose names depend on how its debug data is stored. All of its time is in `inlined_loop`, under four
// functions that C++ tells apart only by their scopes, and under one that the compiler splits in two.
#include <cstdlib>
#include <ctime>

static volatile unsigned long sink;

static inline __attribute__((always_inline)) void inlined_loop(int step)
{
	for (int i = 0; i < 200000; i++)
		sink = sink + step;
}

namespace {
struct Reader {
	__attribute__((noinline)) void serve() { inlined_loop(1); }
};
struct Sender {
	__attribute__((noinline)) void serve() { inlined_loop(2); }
};
}

struct Session {
	__attribute__((noinline)) void open(int id);
	__attribute__((noinline)) void close(int id);
};

void Session::open(int id) { sink = id; }
void Session::close(int id) { sink = -id; }

// The call to abort goes in a cold part, so DWARF gives this function two ranges.
extern "C" __attribute__((noinline)) void in_two_parts()
{
	if (sink == 12345)
		abort();
	inlined_loop(3);
}

int main()
{
	auto first = []() __attribute__((noinline)) { inlined_loop(4); };
	auto second = []() __attribute__((noinline)) { inlined_loop(5); };
	Session session;

	for (int id = 0; id < 20 || clock() < CLOCKS_PER_SEC / 2; id++) {
		session.open(id);
		Reader().serve();
		Sender().serve();
		in_two_parts();
		first();
		second();
		session.close(id);
	}
}
