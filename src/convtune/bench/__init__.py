"""The yardstick: real torch calls with convtune, against PyTorch with and without its own tuner."""
