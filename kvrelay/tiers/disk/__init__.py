"""Keeps pages in a folder that outlasts restarts, and that the workers of a host share.

The folder is its own index: a file's name says which page it holds and how large it is, and its
modification time says when it was last used. So there is no index to damage, and no lock that a
stopped process could keep from the others. `store.py` is the entry point.
"""
