"""Exit codes."""

OK = 0
FAILED = 1
BAD_INPUT = 2
# As a shell reports death by a signal: 128 and its number.
INTERRUPTED = 130
PIPE_CLOSED = 141
