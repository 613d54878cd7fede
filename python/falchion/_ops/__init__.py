"""Each function once: its shapes, its allocation and the native call."""
