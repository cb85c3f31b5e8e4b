"""The GPU backend and its simulator. Importing it imports nothing of CUDA."""
