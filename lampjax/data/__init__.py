"""Sources of batches for the Trainer: arrays, sequences of different lengths, trees and graphs."""

from lampjax.data.batches import Batches
from lampjax.data.buckets import Buckets
from lampjax.data.forest import Forest
from lampjax.data.graph import Graph
from lampjax.data.graphs import Graphs
from lampjax.data.packed import Packed
from lampjax.data.tree import Tree
from lampjax.data.trees import Trees

__all__ = ["Batches", "Buckets", "Forest", "Graph", "Graphs", "Packed", "Tree", "Trees"]
