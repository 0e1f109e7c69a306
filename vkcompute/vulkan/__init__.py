"""The Vulkan backend. It is internal, and the only code that touches the `vulkan` binding."""
