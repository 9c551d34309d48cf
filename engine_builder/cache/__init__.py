"""The cache: keys, a content-addressed store on plain files, the lookup among plans, and remotes.

docs/dev/formats.md gives its format.
"""
