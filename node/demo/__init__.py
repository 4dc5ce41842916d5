"""Synthetic studies with known ground truth, and the demo that uses them."""
