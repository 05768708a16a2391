"""The `emulator` device: a plan's kernels in Triton's interpreter, with every memory access checked."""
