# Skeleton Key on frozen DINOv2 features. Every setting is a default.
