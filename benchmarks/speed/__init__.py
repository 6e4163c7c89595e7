"""Speed and memory of minitrain beside transformers and torchtitan, on the same work."""
