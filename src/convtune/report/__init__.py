"""What was won and why: measurements from any source, as a page, advice and comparisons."""
