"""Read and check the values of options, as people type them."""
