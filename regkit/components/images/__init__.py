"""Image folders and transforms. Pillow and OpenCV are imported on first use."""
