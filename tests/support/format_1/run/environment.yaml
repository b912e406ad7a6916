packages:
  python: 3.11.7
  windlass-rl: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.27.1
  ray: 2.61.0
  hydra-core: 1.3.8
  tokenizers: 0.23.3
  numpy: 2.4.6
  pyarrow: 27.0.0
hardware:
  device: cpu
  device_models:
  - x86_64 CPU with AVX512
  pools:
    main:
      roles:
      - actor
      - critic
      - reference
      - rollout
      nodes: 1
      devices_per_node: 2
  driver:
    platform: Linux-7.3.0-fc-v793-x86_64-with-glibc2.36
    cores: 2
    memory_gib: 23.5
