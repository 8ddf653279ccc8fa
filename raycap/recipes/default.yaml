# Skeleton Key on frozen DINOv2 features, both LSTMs trained together. Every setting is a default.
