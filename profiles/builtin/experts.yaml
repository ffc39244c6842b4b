version: 1
description: For a mixture of experts, speed against the size of its caches, and each source.

repeats: 3
tokens: 256
seconds: 2          # warming the caches may take eight times this
prompt_tokens: 32

# The shares are of the experts. On the CPU the only cache is in RAM, and `resident_share` sets it.
cells:
  - name: all free memory
  - resident_share: [10%, 25%, 50%]
  - resident_share: 25%
    ram_share: 10%
  - resident_share: 25%
    ram_share: 25%
    source: [mmap, mmap-advised, direct, nvme]
