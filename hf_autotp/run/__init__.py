"""The core under every front: a job, its steps and its checkpoints. A front only translates its framework's calls."""
