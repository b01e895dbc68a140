"""Readers of file formats, for the recipes' datasets."""
