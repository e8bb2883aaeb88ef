"""Stands in for aten::convolution and aten::convolution_backward."""
