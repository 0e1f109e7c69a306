"""Operations as data. Each module has one family: its form on the CPU and its Vulkan kernels."""
