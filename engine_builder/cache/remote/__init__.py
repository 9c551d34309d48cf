"""A remote is a bucket, folder or HTTP server that holds entries in the cache's layout, with signed manifests."""
