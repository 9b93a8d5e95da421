"""`sparsejax segment`: trains a network on labelled point clouds, and classifies others."""
