"""Our own kernels for the CPU: a graph is prepared, packed into steps, and run in C++."""
