"""Before step 1: try what would fail later, and test the task on a few examples.

A test yields findings. Each is a few sentences: what is wrong, the evidence, and the remedy.
"""
