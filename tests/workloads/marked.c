/* Serves $REQUESTS pairs of interleaved requests, known only by their USDT marks. /faults takes 37 page faults. */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sdt.h>

int main(void)
{
	static const char faults[] = "/faults/1?key=secret", job[] = "a job";

	for (long id = 1, left = atol(getenv("REQUESTS")); left; left--, id += 2) {
		volatile char *pages = mmap(NULL, 37 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		volatile int status = left % 4 ? 200 : 503;

		DTRACE_PROBE3(cachelens, begin, id, &faults[0], sizeof(faults) - 1);
		for (int i = 0; i < 20; i++)
			pages[i * 4096] = 1;
		DTRACE_PROBE1(cachelens, suspend, id);

		DTRACE_PROBE3(cachelens, begin, id + 1, &job[0], sizeof(job) - 1);
		DTRACE_PROBE2(cachelens, end, id + 1, 200);

		DTRACE_PROBE1(cachelens, resume, id);
		for (int i = 20; i < 37; i++)
			pages[i * 4096] = 1;
		DTRACE_PROBE2(cachelens, end, id, status);
		munmap((void *)pages, 37 * 4096);
	}
	return 0;
}
