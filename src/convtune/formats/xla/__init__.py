"""What XLA and JAX print: HLO, StableHLO and autotune dumps."""
