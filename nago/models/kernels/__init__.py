"""The steps of fused execution: in PyTorch, in C++ for CPUs, and in Triton for GPUs.

A sampled network is hundreds of narrow convolutions. On a CPU it is bound by memory traffic, and on a GPU it should be
bound by kernel launches. So BatchNorm's affine map, the weighted sum and the activation are one step with its own
backward pass, and neither normalised maps nor partial sums are stored.

The tests run the Triton kernels in its interpreter, and build them for sm_80 and sm_90. They cannot show a race within
a kernel, Triton's rounding to bfloat16, or anything of CUDA graphs, NCCL and MPS themselves.
"""
