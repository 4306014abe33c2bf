"""The back ends that keep KV under the GPU pool."""
