"""The radix scheduler: a prefix tree over GPU and host pools, with prefill first. It mirrors SGLang 1.0."""
