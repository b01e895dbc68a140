"""Examine a cluster's hosts and links, with or without a working horovodrun."""
