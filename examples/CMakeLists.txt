# The examples use the public API alone.
