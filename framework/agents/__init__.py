"""Episodes of several turns: tools, environments and users' own agent programs."""
