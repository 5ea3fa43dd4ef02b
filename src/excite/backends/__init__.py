"""For each kind of device, the kernels that run a pass and play a tape. `kernels.choice` loads them by name."""
