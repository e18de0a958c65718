"""A network as a list of typed nodes, and short passes over it.

`capture` records the calls that a network makes, and `recognition` gives them types. `folding`,
`schedule`, `quantisation` and `buffers` prepare them for a runtime. `cuts` and `modules` make
modules of them again.
"""
