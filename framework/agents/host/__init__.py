"""The program of the processes that run users' tools, environments and programs.

A loader imports the user's code and forks workers, and each worker answers one request at a time. In those processes
`framework` is imported under another name, so that a user's own `framework.py` or `engine.py` is the one found. That
is why these modules use relative imports, and only of modules that need nothing else of Windlass.
"""
