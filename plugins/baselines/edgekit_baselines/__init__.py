"""Published networks as edgekit detectors. Each module imports only the library that it wraps."""
