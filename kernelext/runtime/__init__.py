"""The devices that are attached, and running a cell on one."""
