"""A leaner forward and backward pass for MSDNet and RANet, with the same result."""

from gcdm_fast.training.dense.fitness import obstacle
from gcdm_fast.training.dense.graphs import GraphedStep
from gcdm_fast.training.dense.network import DenseNetwork

__all__ = ["DenseNetwork", "GraphedStep", "obstacle"]
