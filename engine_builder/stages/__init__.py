"""Export, clean and compile: values and files in, a file out. They know neither the cache nor each other."""
