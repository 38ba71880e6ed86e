"""These modules describe the devices that kernels can be made for, and find the attached ones."""
