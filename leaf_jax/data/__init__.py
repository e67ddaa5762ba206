"""From a directory or a table of images to decoded, split and augmented batches."""
