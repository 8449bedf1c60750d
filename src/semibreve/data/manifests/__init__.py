"""Reading and writing manifests and annotation files."""
