"""Front ends: each turns a framework's calls into Problems."""
