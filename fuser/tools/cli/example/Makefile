# Written by `fuserc library`, which will replace it.
CFLAGS ?= -O2 -Wall -Wextra

# With $ORIGIN, the program finds the library in its own folder, wherever that is moved.
example: example.c fuser.h libmodel.so
	$(CC) -std=c99 $(CFLAGS) example.c -o $@ $(LDFLAGS) -L. -lmodel -lm -Wl,-rpath,'$$ORIGIN'

clean:
	rm -f example

.PHONY: clean
