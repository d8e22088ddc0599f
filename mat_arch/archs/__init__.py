"""Networks for BasicSR's ARCH_REGISTRY."""
