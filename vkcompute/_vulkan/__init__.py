"""Devices, memory, pipelines and commands. Only this code touches the `vulkan` binding."""
