"""The devices that are attached, and moving tensors to one."""
