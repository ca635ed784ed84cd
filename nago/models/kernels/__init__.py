"""The steps of fused execution: in PyTorch, in C++ for CPUs, and in Triton for GPUs."""
