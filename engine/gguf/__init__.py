"""The GGUF file format: headers, metadata, tensor types and shards."""
