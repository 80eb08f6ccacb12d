/* Sends one client's bytes back to it, on the loopback port that the argument gives. */
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int listener = socket(AF_INET, SOCK_STREAM, 0), client;
	char bytes[256];
	ssize_t length;

	address.sin_port = htons(count > 1 ? atoi(arguments[1]) : 0);
	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 1))
		return 1;
	puts("ready");
	fflush(stdout);
	client = accept(listener, NULL, NULL);
	while ((length = read(client, bytes, sizeof(bytes))) > 0 && write(client, bytes, length) == length)
		;
	return 0;
}
