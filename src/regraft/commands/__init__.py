"""The public functions. Each declares its options, for the command line too, and imports its operation when called."""
