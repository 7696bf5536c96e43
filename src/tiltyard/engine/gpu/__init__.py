"""What runs only on a GPU or on several: attention kernels, compiled training and sharding."""
