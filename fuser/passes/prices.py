"""The rates at which instructions, bytes and launches are traded. They are an H100's, from its data sheet."""

INSTRUCTIONS_PER_BYTE = 9  # of `Elementwise.cost`, which threads get through in the time that memory moves a byte
WORTH_STORING = 2 * INSTRUCTIONS_PER_BYTE  # A value that costs more than this is computed once, if it has two readers.
LAUNCH_BYTES = 1 << 16  # One program moves about this much in the time of a launch.

# The price of saving a byte for backward, which reads it. Forward may also have to write it, or to hold it for longer.
HELD_ANYWAY, WRITTEN_ANYWAY, WRITTEN = 10, 11, 20
