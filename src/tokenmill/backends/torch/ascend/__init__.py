"""Huawei Ascend NPUs, plugged in like a device from another package."""
