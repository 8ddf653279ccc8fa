"""Image encoders, and the kinds of image that they take."""
