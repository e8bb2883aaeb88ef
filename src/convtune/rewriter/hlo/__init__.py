"""HLO text, to and from a GeneralConvolution."""
