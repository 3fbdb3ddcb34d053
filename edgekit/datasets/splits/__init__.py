"""Train, validation and test splits: grouping of related images, assignment and fingerprints."""
