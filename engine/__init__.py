"""The code that runs torch on a device: the registry, collectives, the FSDP2 engine, heads, attention and samplers."""
