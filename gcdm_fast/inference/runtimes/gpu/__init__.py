"""The native runtime on a GPU: the same graph and memory layout, run by Triton kernels.

Importing anything from here imports Triton.
"""
