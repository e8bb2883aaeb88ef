"""The autotuning log: one `tensorflow.AutotuningLog` a tuning. docs/log.md gives the format."""
