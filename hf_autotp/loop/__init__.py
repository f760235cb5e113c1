"""A hand-written training loop, with the loading, splitting, batches and saving of the trainers."""
