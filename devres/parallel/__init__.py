"""Running one module on several devices: replicas, DataParallel, Pool and check."""
