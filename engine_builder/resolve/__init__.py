"""From a spec to engines: keys, then the cache, then the remote, then a build."""
