"""The HTTP service. It calls the library, and leaves all decisions about keys and builds to it. See docs/serving.md."""
